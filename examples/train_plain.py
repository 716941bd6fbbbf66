"""An ordinary PyTorch training script, which knows nothing of rpcloader. `demo.py` runs it.

    python train_plain.py /data/train
    rpcloader run -- python train_plain.py /data/train

It prints a line of JSON with each epoch's images a second, and checksums of all images and labels.
The model is tiny, so that loading is the limit, as it is beside a fast GPU.
"""

import argparse
import json
import os
import time
import zlib

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder
from tqdm import tqdm

MAX_WORKERS = 4


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a tiny classifier on an ImageFolder.")
    parser.add_argument("data", help="the ImageFolder's root")
    parser.add_argument("--epochs", type=int, default=30)
    args = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(1)
    transform = transforms.Compose(
        [
            transforms.RandomResizedCrop(224),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
        ]
    )
    dataset = ImageFolder(args.data, transform)
    workers = min(MAX_WORKERS, len(os.sched_getaffinity(0)))
    loader = DataLoader(dataset, 32, shuffle=True, num_workers=workers, persistent_workers=True)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 14 * 14, len(dataset.classes)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    rates, image_sum, label_sum = [], 0, 0
    # With a delay, the bar appears at the first batch, below whatever the loader prints before it.
    with tqdm(total=args.epochs * len(dataset), unit=" images", delay=0.01) as progress:
        for _ in range(args.epochs):
            began = time.perf_counter()
            for images, labels in loader:
                loss = nn.functional.cross_entropy(model(images[..., ::16, ::16]), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                image_sum = zlib.crc32(images.numpy(), image_sum)
                label_sum = zlib.crc32(labels.numpy(), label_sum)
                progress.update(len(images))
            rates.append(len(dataset) / (time.perf_counter() - began))
    print(json.dumps({"rates": rates, "images": image_sum, "labels": label_sum}))


if __name__ == "__main__":
    main()
