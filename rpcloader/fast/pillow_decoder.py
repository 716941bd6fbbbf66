"""Keeps the pixels of Pillow's JPEGs and PNGs.

Pillow still opens the file, reads its header and runs its own `load()`, so the image's class,
`info`, laziness and errors are its own. On a hit only the decoder is replaced, by one that finds
the pixels in place.
"""

import functools
import io
from collections.abc import Callable
from types import ModuleType
from typing import Any

import PIL
from PIL import Image, ImageFile

from rpcloader.fast import decoded, pixels, switch
from rpcloader.fast.decoded import EncodedImage
from rpcloader.fast.machine_code import Scratch
from rpcloader.fast.patches import is_unpatched
from rpcloader.fast.pixels import PIXEL_BYTES

PROFILED_AS = {"_load_kept": "decoded image from the cache (fast path)"}

_CLASSES = {"PIL.JpegImagePlugin": "JpegImageFile", "PIL.PngImagePlugin": "PngImageFile"}
_DECODER = "rpcloader"
# The methods that Pillow's `load()` calls.
_STEPS = ("load_prepare", "load_seek", "load_read", "load_end")
_own_load, _own_get_decoder = ImageFile.ImageFile.load, Image._getdecoder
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
        and _pixel_bytes(image) >= decoded.MIN_PIXEL_BYTES
        and _is_one_tile(image)
        and decoded.is_on()
        and _loads_as_shipped(image)
    )


def _loads_as_shipped(image: Any) -> bool:
    """A user's step would change the pixels that are kept, and then change them again on a hit."""
    return (
        (ImageFile.ImageFile.load, Image._getdecoder) == (_own_load, _own_get_decoder)
        and is_unpatched(type(image))
        and is_unpatched(ImageFile.ImageFile)
        and vars(image).keys().isdisjoint(_STEPS)
    )


def _pixel_bytes(image: Image.Image) -> int:
    return image.width * image.height * PIXEL_BYTES.get(image.mode, 0)


def _is_one_tile(image: Any) -> bool:
    """Whether one of Pillow's native decoders makes the whole image, in one go."""
    if len(image.tile) != 1 or getattr(image, "is_animated", False):
        return False
    decoder, extent, *_ = image.tile[0]
    # From Pillow 13.1 on, a tile that covers the image has no extent.
    return decoder not in Image.DECODERS and (not extent or tuple(extent) == (0, 0, *image.size))


def _entry_of(image: Any) -> EncodedImage:
    settings = *image.tile[0], image.decoderconfig, ImageFile.LOAD_TRUNCATED_IMAGES
    layout = image.mode, image.size, image.info.get("interlace")
    return EncodedImage.in_file(image.fp, PIL.__version__, *layout, *settings)


def _load(image: Any) -> Any:
    encoded = _entry_of(image)
    if kept := encoded.get(lambda size: _scratch.block(size).data.data[:size]):
        return _load_kept(image, *kept)
    digest = decoded.is_wanted(encoded.key, _pixel_bytes(image)) and encoded.digest()
    if not digest:
        return _own_load(image)
    return _load_and_keep(image, functools.partial(encoded.put, digest))


def _load_and_keep(image: Any, keep: Callable[[bytes, memoryview], None]) -> Any:
    """Calls `keep` with the note and the pixels that `_load_kept` needs, if they can be kept."""
    file, size = image.fp, _pixel_bytes(image)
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
            keep(position.to_bytes(8, "little"), data.data[:size])
        file.seek(position)
    finally:
        image._exclusive_fp = is_pillows
        if is_pillows and image._close_exclusive_fp_after_loading and image.fp is None:
            file.close()
    return access


def _load_kept(image: Any, note: bytes | memoryview, data: memoryview) -> Any:
    file, (_, extent, offset, _) = image.fp, image.tile[0]
    image.im = pixels.copy_in(data, image.mode, image.size)
    image.tile = [ImageFile._Tile(_DECODER, extent, offset, ())]
    access = _own_load(image)
    if not file.closed:
        file.seek(int.from_bytes(note, "little"))  # Where the real decoder would have stopped.
    return access


def _gives_pillows_image(plugin: Any, kind: Any) -> bool:
    """Compares a made-up file as Pillow alone loads it, as a miss does and as a hit does."""
    picture: Any = Image.frombytes("RGB", (16, 5), bytes(range(240)))
    # `save` would import further plugins, which changes the order in which formats are tried.
    picture.encoderinfo, picture.encoderconfig = {}, ()
    plugin._save(picture, saved := io.BytesIO(), "")
    files = [io.BytesIO(saved.getvalue()) for _ in range(3)]
    own, missed, hit = images = list(map(kind, files))
    if not (kind.load is _own_load and _is_one_tile(missed) and _entry_of(missed).digest()):
        return False
    _own_load(own)
    _load_and_keep(missed, functools.partial(_load_kept, hit))
    expected, *others = (
        (image.tile, image.fp, image.readonly, image.info, file.tell(), image.tobytes())
        for image, file in zip(images, files, strict=True)
    )
    return others == [expected, expected]


def install(plugin: ModuleType) -> None:
    kind = getattr(plugin, _CLASSES[plugin.__name__])

    @functools.wraps(_own_load)
    def load(self: Any) -> Any:
        if self.tile and type(self) is kind and _can_be_kept(self):
            return _load(self)
        return ImageFile.ImageFile.load(self)

    if all(map(pixels.is_pillows, (kind.load, _own_load, _own_get_decoder))):
        Image.register_decoder(_DECODER, _AlreadyDecoded)
        if _gives_pillows_image(plugin, kind):
            kind.load = load
        else:
            difference = f"it differs from Pillow {PIL.__version__} on a test image"
            switch.switch_off(plugin.__name__, difference)
