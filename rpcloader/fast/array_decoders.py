"""Keeps what the image decoders of OpenCV, torchvision and torchcodec return."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import BuiltinFunctionType, ModuleType
from typing import Any

import msgspec
import numpy as np
import torch
import wrapt

from rpcloader.fast import decoded
from rpcloader.fast.decoded import EncodedImage
from rpcloader.payload.buffers.allocators import bytes_of
from rpcloader.payload.buffers.tensors import is_ordinary

PROFILED_AS = {"_rebuild": "decoded image from the cache (fast path)"}

# For a module, the object that has its decoders, and their names. Each decoder takes the encoded
# bytes or a path, and then whole numbers. torch's operators are looked up at each call, so a
# decoder that the user has imported by name is served too.
_DECODERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "cv2": (lambda module: module, "imread imdecode"),
    "torchvision.io.image": (
        lambda _: torch.ops.image,
        "decode_image decode_jpeg decode_png decode_webp",
    ),
    "torchcodec.decoders._image_decoders": (
        lambda module: module,
        "_decode_jpeg _decode_png _decode_webp",
    ),
}
# JPEG, PNG and WebP. Formats such as BMP are no slower to decode than to look up.
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"RIFF")
_MIN_ENCODED_BYTES = 2048


def _in_file(path: Any, decoder: tuple[Any, ...]) -> EncodedImage | None:
    if not (isinstance(path, str | Path) and os.path.isfile(path)):
        return None
    try:
        with open(path, "rb", buffering=0) as file:
            if not file.read(4).startswith(_SIGNATURES):
                return None
            # The decoder opens the path anew, and by then another file may have that name.
            return EncodedImage.in_file(file, *decoder)._replace(read=Path(path).read_bytes)
    except OSError:
        return None  # OpenCV raises no error for a file that it can't read.


def _in_memory(source: Any, decoder: tuple[Any, ...]) -> EncodedImage | None:
    data = _flat_bytes(source)
    if data and len(data) >= _MIN_ENCODED_BYTES and bytes(data[:4]).startswith(_SIGNATURES):
        return EncodedImage.in_memory(data, *decoder)
    return None


def _flat_bytes(source: Any) -> memoryview | None:
    if type(source) is np.ndarray and source.dtype == np.uint8 and source.flags.c_contiguous:
        return source.data if source.ndim == 1 else None
    is_bytes = is_ordinary(source) and source.dtype is torch.uint8 and source.is_contiguous()
    return bytes_of(source).data if is_bytes and source.dim() == 1 else None


def _pixels_of(result: Any) -> tuple[bytes, memoryview] | None:
    """The note and the bytes from which `_rebuild` makes an equal result, if it can."""
    if type(result) is np.ndarray and result.dtype == np.uint8 and result.flags.c_contiguous:
        return msgspec.msgpack.encode((result.shape, None)), result.reshape(-1).data
    if is_ordinary(result) and result.dtype is torch.uint8:
        order = sorted(range(result.dim()), key=result.stride, reverse=True)
        if result.permute(order).is_contiguous():
            note = msgspec.msgpack.encode((tuple(result.shape), result.stride()))
            return note, bytes_of(result).data
    return None


def _rebuild(flat: Any, note: memoryview) -> Any:
    shape, strides = msgspec.msgpack.decode(note)
    if strides is None:
        flat.resize(shape, refcheck=False)  # The size stays, so the array keeps its own memory.
        return flat
    return flat.as_strided(shape, strides).detach()


def _decode(encoded: EncodedImage, gives_arrays: bool, decode: Callable[[], Any]) -> Any:
    flat: Any = None

    def allocate(size: int) -> memoryview:
        nonlocal flat
        if gives_arrays:
            flat = np.empty(size, np.uint8)
            return memoryview(flat)
        flat = torch.empty(size, dtype=torch.uint8, device="cpu")
        return bytes_of(flat).data

    if kept := encoded.get(allocate):
        return _rebuild(flat, kept[0])
    # The image's size is not known yet. `put` still keeps to the store's own limit.
    digest = encoded.digest() if decoded.is_wanted(encoded.key, decoded.MIN_PIXEL_BYTES) else None
    result = decode()
    if digest and (found := _pixels_of(result)) and len(found[1]) >= decoded.MIN_PIXEL_BYTES:
        encoded.put(digest, *found)
    return result


def _keeping(library: str, name: str) -> Callable[..., Any]:
    find = _in_file if name == "imread" else _in_memory

    def call(own: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
        is_usual = all(isinstance(each, int) for each in (*args[1:], *kwargs.values()))
        if args and is_usual and decoded.is_on():
            version = sys.modules[library].__version__  # At `install` it may not be set yet.
            if encoded := find(args[0], (library, version, name, args[1:], kwargs)):
                return _decode(encoded, library == "cv2", lambda: own(*args, **kwargs))
        return own(*args, **kwargs)

    return call


def install(module: ModuleType) -> None:
    find_owner, names = _DECODERS[module.__name__]
    owner, library = find_owner(module), module.__name__.partition(".")[0]
    for name in names.split():
        own: Any = getattr(owner, name, None)
        # Anything but native code is a user's replacement, or a stand-in that raises an error.
        if type(own) is BuiltinFunctionType or type(own).__module__ == "torch._ops":
            setattr(owner, name, wrapt.FunctionWrapper(own, _keeping(library, name)))
