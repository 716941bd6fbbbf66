"""Pictures cut from the photographs that ship inside scikit-image: real data, no download."""

import random
from collections.abc import Iterator
from importlib.metadata import files
from pathlib import Path

from PIL import Image

# Opened as files, since skimage.data's functions download whatever the wheel lacks.
PHOTOGRAPHS = {
    "astronaut": "astronaut.png",
    "cat": "chelsea.png",
    "coffee": "coffee.png",
    "galaxies": "hubble_deep_field.jpg",
    "motorcycle": "motorcycle_left.png",
    "retina": "retina.jpg",
    "rocket": "rocket.jpg",
    "tissue": "ihc.png",
}
TYPICAL_IMAGENET_SIZE = (500, 375)


def cut_photos(per_class: int, size: tuple[int, int]) -> Iterator[tuple[str, Image.Image]]:
    """Yield (class name, picture) for random parts of each photograph, the same on every call."""
    rng = random.Random(0)
    # Their folder depends on scikit-image's version.
    installed = {file.name: file for file in files("scikit-image")}
    for name, file_name in PHOTOGRAPHS.items():
        photo = Image.open(installed[file_name].locate()).convert("RGB")
        largest_scale = min(photo.width / size[0], photo.height / size[1])
        for _ in range(per_class):
            scale = largest_scale * rng.uniform(0.5, 1)
            width, height = int(size[0] * scale), int(size[1] * scale)
            left, top = rng.randint(0, photo.width - width), rng.randint(0, photo.height - height)
            yield name, photo.resize(size, box=(left, top, left + width, top + height))


def write_image_folder(root: Path, per_class: int = 64) -> Path:
    """Fill `root` with JPEGs, one folder a class, as torchvision's ImageFolder expects."""
    for number, (name, picture) in enumerate(cut_photos(per_class, TYPICAL_IMAGENET_SIZE)):
        (root / name).mkdir(parents=True, exist_ok=True)
        picture.save(root / name / f"{number:05}.jpg", quality=90)
    return root
