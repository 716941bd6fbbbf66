"""The datasets, which nodes import by name. A sample is a tensor and a label.

torchvision is imported only where it is used: it would add seconds to every dataset's first batch.
"""

import os
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch.utils.data import Dataset

from examples.photos import cut_photos

SLOWDOWN_VARIABLE = "BENCHMARK_SLOWDOWN"
LONG_EPOCH = 500_000
IMAGE_SHAPE = (3, 224, 224)
DISTINCT_IMAGES = 128
CLASSES = 10
POLYGONS = 60
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
STRAY_VALUES = ("erased to a constant", "erased to noise", "padded")

Sample = tuple[torch.Tensor, int]


class Repeated(Dataset):
    """A few samples over and over, so that no epoch ends in the middle of a measurement."""

    def __init__(self, samples: Sequence[Sample], length: int = LONG_EPOCH) -> None:
        self.samples = samples
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Sample:
        return self.samples[index % len(self.samples)]


class Sleepy(Repeated):
    """Samples that take time but no CPU, so that one core can play many workers."""

    def __init__(self, sleep_s: float, length: int = LONG_EPOCH, floats: int = 128) -> None:
        super().__init__(_ready_made(_random_floats(256, floats)).samples, length)
        self.sleep_s = sleep_s

    def __getitem__(self, index: int) -> Sample:
        time.sleep(self.sleep_s * float(os.environ.get(SLOWDOWN_VARIABLE, 1)))
        return super().__getitem__(index)


class Polygons(Dataset):
    """Each sample is a list of small arrays, like the outlines of the objects in a picture."""

    def __init__(self, convert: Callable) -> None:
        self.convert = convert

    def __len__(self) -> int:
        return LONG_EPOCH

    def __getitem__(self, index: int) -> list:
        return [self.convert(np.full(20, index + n, np.float32)) for n in range(POLYGONS)]


def _ready_made(tensors: Sequence[torch.Tensor], length: int = LONG_EPOCH) -> Repeated:
    return Repeated([(tensor, i % CLASSES) for i, tensor in enumerate(tensors)], length)


def _random_floats(count: int, *shape: int) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for _ in range(count)]


def tiny(length: int = LONG_EPOCH) -> Repeated:
    return _ready_made(_random_floats(256, 128), length)


def noise() -> Repeated:
    return _ready_made(_random_floats(DISTINCT_IMAGES, *IMAGE_SHAPE))


def uint8_photographs() -> Repeated:
    from torchvision.transforms.functional import pil_to_tensor

    pictures = cut_photos(per_class=16, size=IMAGE_SHAPE[1:])
    return _ready_made([pil_to_tensor(picture).contiguous() for _, picture in pictures])


def normalise(images: torch.Tensor) -> torch.Tensor:
    """Do ToTensor's and Normalize's arithmetic on a uint8 image or batch, on any device."""
    scaled = images.float().div_(255)
    # We use plain numbers, since copying a tensor of means to the GPU would wait for it each time.
    for channel, mean, std in zip(scaled.unbind(-3), MEAN, STD, strict=True):
        channel.sub_(mean).div_(std)
    return scaled


def photographs() -> Repeated:
    return _ready_made([normalise(image) for image, _ in uint8_photographs().samples])


def with_strays(how: str) -> Repeated:
    """Return the photographs with values that Normalize can't give. `how` is in STRAY_VALUES."""
    from torchvision.transforms import RandomErasing

    def pad(image: torch.Tensor) -> torch.Tensor:
        rows, columns = torch.randint(64, (2,)).tolist()
        return torch.nn.functional.pad(image[:, rows:, columns:], (0, columns, 0, rows))

    changes = RandomErasing(0.25), RandomErasing(0.25, value="random"), pad
    change = changes[STRAY_VALUES.index(how)]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return _ready_made([change(image) for image, _ in photographs().samples])


def jpegs(root: str, normalised: bool = True) -> Repeated:
    from torchvision import transforms
    from torchvision.datasets import ImageFolder

    steps = [transforms.RandomResizedCrop(IMAGE_SHAPE[1:]), transforms.RandomHorizontalFlip()]
    if normalised:
        steps += [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    else:
        steps += [transforms.PILToTensor()]
    return Repeated(ImageFolder(root, transforms.Compose(steps)))
