"""Keeps the pixels of Pillow's JPEGs and PNGs.

Pillow still opens the file, reads its header and runs its own `load()`, so the image's class,
`info`, laziness and errors are its own. On a hit only the decoder is replaced, by one that finds
the pixels in place.
"""

import functools
import io
from types import ModuleType
from typing import Any

import PIL
from PIL import Image, ImageFile

from rpcloader.fast import decoded, pixels
from rpcloader.fast.decoded import EncodedImage
from rpcloader.fast.machine_code import Scratch
from rpcloader.fast.pixels import PIXEL_BYTES

PROFILED_AS = {"_load_kept": "decoded image from the cache (fast path)"}

_CLASSES = {"PIL.JpegImagePlugin": "JpegImageFile", "PIL.PngImagePlugin": "PngImageFile"}
_DECODER = "rpcloader"
_own_load = ImageFile.ImageFile.load
_scratch = Scratch()


class _AlreadyDecoded(ImageFile.PyDecoder):
    _pulls_fd = True

    def decode(self, buffer: Any) -> tuple[int, int]:
        return -1, 0


def _can_be_kept(image: Any) -> bool:
    file = image.fp
    # Another kind of file may be slow to seek in, as one in an archive or over a network is.
    is_local = type(file) is io.BytesIO or (
        type(file) is io.BufferedReader and type(file.raw) is io.FileIO
    )
    return (
        is_local
        and not file.closed
        and file.seekable()
        and len(image.tile) == 1
        and image.tile[0][0] not in Image.DECODERS
        and image.width * image.height * PIXEL_BYTES.get(image.mode, 0) >= decoded.MIN_PIXEL_BYTES
        and tuple(image.tile[0][1]) == (0, 0, *image.size)
        and not getattr(image, "is_animated", False)
        and decoded.is_on()
    )


def _load(image: Any) -> Any:
    file, size = image.fp, image.width * image.height * PIXEL_BYTES[image.mode]
    settings = *image.tile[0], image.decoderconfig, ImageFile.LOAD_TRUNCATED_IMAGES
    interlace = image.info.get("interlace")
    encoded = EncodedImage.in_file(file, PIL.__version__, image.mode, interlace, *settings)
    if kept := encoded.get(lambda size: _scratch.block(size).data.data[:size]):
        return _load_kept(image, *kept)
    digest = decoded.is_wanted(encoded.key, size) and encoded.digest()
    if not digest:
        return _own_load(image)
    # Pillow's buffer may hold bytes from before the file was rewritten. This seek drops them.
    file.seek(0, io.SEEK_END)
    # Pillow would close a file that it has opened, which we have yet to read again.
    is_pillows, image._exclusive_fp = image._exclusive_fp, False
    try:
        access = _own_load(image)
        position, data = file.tell(), _scratch.block(size).data
        # On a hit Pillow skips a PNG's chunks, which fails if they are cut short.
        file.seek(position - 4)
        if image.format != "PNG" or file.read(4) == b"IEND":
            pixels.copy_out(image, (0, 0, image.width, image.height), data)
            encoded.put(digest, position.to_bytes(8, "little"), data.data[:size])
        file.seek(position)
    finally:
        image._exclusive_fp = is_pillows
        if is_pillows and image._close_exclusive_fp_after_loading and image.fp is None:
            file.close()
    return access


def _load_kept(image: Any, note: memoryview, data: memoryview) -> Any:
    file, (_, extent, offset, _) = image.fp, image.tile[0]
    image.im = pixels.copy_in(data, image.mode, image.size)
    image.tile = [ImageFile._Tile(_DECODER, extent, offset, ())]
    access = _own_load(image)
    if not file.closed:
        file.seek(int.from_bytes(note, "little"))  # Where the real decoder would have stopped.
    return access


def install(plugin: ModuleType) -> None:
    kind = getattr(plugin, _CLASSES[plugin.__name__])

    @functools.wraps(_own_load)
    def load(self: Any) -> Any:
        is_unread = self.tile and type(self) is kind
        if is_unread and ImageFile.ImageFile.load is _own_load and _can_be_kept(self):
            return _load(self)
        return ImageFile.ImageFile.load(self)

    if kind.load is _own_load and pixels.is_pillows(_own_load):
        Image.register_decoder(_DECODER, _AlreadyDecoded)
        kind.load = load
