"""Copies pixels between Pillow's images and our own memory, laid out as Pillow has them."""

from typing import Any

import PIL
from PIL import Image

from rpcloader.payload.buffers.allocators import Bytes

Box = tuple[int, int, int, int]
Size = tuple[int, int]

# The modes of 8-bit images, and the bytes that Pillow takes for a pixel. RGB has one to spare.
PIXEL_BYTES = {"L": 1, "RGB": 4, "YCbCr": 4, "RGBA": 4, "RGBa": 4, "CMYK": 4}
_OLDEST_PILLOW = 11


def is_pillows(function: object) -> bool:
    """Whether it is Pillow's own and no user's replacement, in a version that we can work with."""
    home = getattr(function, "__globals__", {}).get("__package__")
    return home == "PIL" and int(PIL.__version__.partition(".")[0]) >= _OLDEST_PILLOW


def _mapped(data: Bytes | memoryview, mode: str, size: Size) -> Any:
    """`Image.frombuffer` does this too, but only for some modes, and RGB is not among them."""
    pillow: Any = Image
    return pillow.core.map_buffer(data, size, "raw", 0, (mode, 0, 1))


def copy_out(image: Image.Image, box: Box, data: Bytes) -> None:
    """Writes the part of a loaded image that is inside `box` to the start of `data`."""
    left, top, right, bottom = box
    width, height = image.size
    target = _mapped(data, image.mode, (right - left, bottom - top))
    target.paste(image.im, (-left, -top, width - left, height - top))


def copy_in(data: Bytes | memoryview, mode: str, size: Size) -> Any:
    """Pillow's inner image with a copy of these pixels. Unlike a mapped one, it owns its memory."""
    return _mapped(data, mode, size).copy()
