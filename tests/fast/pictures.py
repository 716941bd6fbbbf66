import io

import numpy as np
import torch
from PIL import Image

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def noise(size, mode="RGB", seed=0):
    count = size[0] * size[1] * Image.getmodebands(mode)
    image = Image.frombytes(mode, size, np.random.default_rng(seed).bytes(count))
    image.info["seed"] = seed
    return image


def encoded(image, format="JPEG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def write_folder(root, count=8, size=(200, 150)):
    for number in range(count):
        (folder := root / f"class{number % 2}").mkdir(parents=True, exist_ok=True)
        picture = noise((size[0] + number, size[1]), seed=number)
        (folder / f"{number}.jpg").write_bytes(encoded(picture))
    return root


def described(value):
    """All that a caller can tell of an image, a tensor or an array."""
    if isinstance(value, Image.Image):
        # RGBX shows the spare byte of each pixel too.
        pixels = value.tobytes("raw", "RGBX" if value.mode == "RGB" else value.mode)
        return type(value), value.mode, value.size, value.info, value.readonly, pixels
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.strides, value.flags.owndata, value.tobytes()
    if isinstance(value, torch.Tensor):
        bits = value.as_subclass(torch.Tensor).contiguous().flatten().view(torch.uint8)
        return type(value), value.dtype, value.shape, value.stride(), bits.numpy().tobytes()
    if isinstance(value, dict):
        return {key: described(each) for key, each in value.items()}
    return type(value)(map(described, value)) if type(value) in (list, tuple) else value
