"""A short cut for the commonest result, an RGB image from Pillow.

Its own pickle costs two more passes over the pixels on every hit. Here they are kept as Pillow has
them in memory, four bytes each, so that the caller's copy of them can be the image as it is.
"""

import importlib
import pickle
import sys
from typing import Any

import numpy as np

from rpcloader.payload.buffers.allocators import bytes_of
from rpcloader.payload.buffers.tensors import Buffer, Storage
from rpcloader.payload.pickling import Payload


def pack(result: Any) -> Payload | None:
    """Packs a plain RGB image, and returns None for any other result."""
    pillow = sys.modules.get("PIL.Image")
    if not (pillow and type(result) is pillow.Image and result.mode == "RGB" and all(result.size)):
        return None
    head = pickle.dumps(_Rebuild(result.size, result.info), 5, buffer_callback=lambda _: False)
    return Payload(head, [Buffer(np.frombuffer(result.tobytes("raw", "RGBX"), np.uint8))])


class _Rebuild:
    def __init__(self, size: tuple[int, int], info: dict[Any, Any]) -> None:
        self._size, self._info = size, info

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self._size, self._info, pickle.PickleBuffer(bytearray()))


def _rebuild(size: tuple[int, int], info: dict[Any, Any], pixels: Storage) -> object:
    pillow: Any = sys.modules.get("PIL.Image") or importlib.import_module("PIL.Image")
    data = pixels if isinstance(pixels, bytearray) else bytes_of(pixels).data
    # `Image.frombuffer` does the same, but would give a read-only image of mode RGBX.
    image = pillow.Image()._new(pillow.core.map_buffer(data, size, "raw", 0, ("RGB", 0, 1)))
    image.info = info
    return image
