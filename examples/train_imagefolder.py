"""Train a small classifier on an ImageFolder that data nodes read, decode and augment.

With no arguments, it starts two nodes on this machine and makes its own pictures. On a cluster,
run `python -m rpcloader.launch --host 0.0.0.0` on each data node, and then:

    python train_imagefolder.py --workers node01,node02 --data /data/train
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch import nn
from torchvision import transforms
from torchvision.datasets import ImageFolder
from tqdm import tqdm

from rpcloader import RemoteDataLoader, RemoteDataset


def train(workers: str, root: str, epochs: int) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    transform = transforms.Compose(
        [
            transforms.RandomResizedCrop(64),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
        ]
    )
    with (
        # The nodes build the ImageFolder: this process never opens a picture.
        RemoteDataset(workers, ImageFolder, root=root, transform=transform) as dataset,
        RemoteDataLoader(dataset, batch_size=32, shuffle=True, device=device) as loader,
    ):
        model = small_convnet(len(dataset.classes)).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        for epoch in range(1, epochs + 1):
            progress = tqdm(loader, desc=f"epoch {epoch}/{epochs}", unit="batch")
            for images, labels in progress:
                loss = nn.functional.cross_entropy(model(images), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
        print(loader.stats())


def small_convnet(classes: int) -> nn.Module:
    layers = []
    for inputs, outputs in [(3, 16), (16, 32), (32, 64)]:
        layers += [nn.Conv2d(inputs, outputs, 3, stride=2), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


@contextmanager
def local_launcher(workers: int = 1) -> Iterator[str]:
    """Stand in for a data node: run a launcher on this machine and give its address."""
    command = [sys.executable, "-m", "rpcloader.launch", "--port", "0", f"--workers={workers}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            ready = re.match(r"rpcloader listening on (\S+:\d+)", launcher.stdout.readline())
            if ready is None:
                sys.exit("The launcher did not start: see its message above.")
            yield ready[1]
        finally:
            launcher.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", help="the ImageFolder's root, as the nodes see it")
    parser.add_argument("--workers", help="the data nodes, such as 'node[01-04]:6543'")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    if args.workers and not args.data:
        parser.error("--workers needs --data, a folder that those nodes can read")

    with ExitStack() as stack:
        if not args.data:
            from photos import write_image_folder  # Only the demo's pictures need scikit-image.

            args.data = stack.enter_context(tempfile.TemporaryDirectory())
            write_image_folder(Path(args.data))
        if not args.workers:
            args.workers = ",".join(stack.enter_context(local_launcher()) for _ in range(2))
        train(args.workers, args.data, args.epochs)


if __name__ == "__main__":
    main()
