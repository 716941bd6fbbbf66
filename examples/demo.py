"""The same model, first starved by one local worker and then fed by a pool of two nodes.

The nodes are launchers on this machine. Where that has too few cores for them to add anything, each
sample also sleeps, which stands for decoding on cores that the trainer's machine lacks.
"""

import os
import tempfile
import time
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from photos import write_image_folder
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import default_loader
from train_imagefolder import local_launcher, small_convnet

from rpcloader import RemoteDataLoader, WorkerPool

NODES, WORKERS_EACH = 2, 4
DELAY_S = 0.02
EPOCHS = 2


def read_picture(delay_s: float, path: str) -> Image.Image:
    time.sleep(delay_s)
    return default_loader(path)


def train(loader: Iterable[list[torch.Tensor]], classes: int) -> tuple[float, float]:
    """Samples a second, and the share of the time spent waiting, once the first batch has come."""
    torch.manual_seed(0)
    model = small_convnet(classes)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    samples, working_s, began = 0, 0.0, None
    for _ in range(EPOCHS):
        for images, labels in loader:
            step_began = time.perf_counter()
            began = began or step_began
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            samples += len(images)
            working_s += time.perf_counter() - step_began
    elapsed_s = time.perf_counter() - began
    return samples / elapsed_s, 1 - working_s / elapsed_s


def main() -> None:
    torch.set_num_threads(1)
    cores, needed = len(os.sched_getaffinity(0)), NODES * WORKERS_EACH + 1
    delay_s = DELAY_S if cores < needed else 0.0
    if delay_s:
        print(
            f"This machine has {cores} cores, and the pool would need {needed}. So each sample "
            f"sleeps for {delay_s * 1000:g} ms, in both runs, in place of heavier work."
        )
    transform = transforms.Compose(
        [transforms.RandomResizedCrop(64), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    )
    with ExitStack() as stack:
        root = write_image_folder(Path(stack.enter_context(tempfile.TemporaryDirectory())), 32)
        dataset = ImageFolder(root, transform, loader=partial(read_picture, delay_s))
        nodes = [stack.enter_context(local_launcher(WORKERS_EACH)) for _ in range(NODES)]
        pool = stack.enter_context(WorkerPool(nodes, min_nodes=NODES))
        loaders = {
            "one local worker": DataLoader(dataset, 8, shuffle=True, num_workers=1),
            f"a pool of {NODES * WORKERS_EACH} workers": RemoteDataLoader(
                dataset, 8, shuffle=True, workers=pool
            ),
        }
        for name, loader in loaders.items():
            rate, waiting = train(loader, len(dataset.classes))
            print(f"With {name}: {rate:,.0f} samples/s, waiting {waiting:.0%} of the time.")
        print(f"\n{loader.stats()}")


if __name__ == "__main__":
    main()
