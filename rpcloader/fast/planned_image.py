"""An image that notes crops, a resize and flips, and carries them out together when it is read.

The library's own transforms are called on it, so they draw just what they would have drawn. It is
given only to transforms that are known not to keep it, and the user's code never sees one.
"""

from typing import Any

import numpy as np
from PIL import Image

from rpcloader.fast import pixels, resize
from rpcloader.fast.machine_code import Block, Scratch
from rpcloader.fast.pixels import PIXEL_BYTES, Box, Size
from rpcloader.fast.resize import Resize

_MODES = ("L", "RGB")
# Loading an image of one of these classes changes neither its mode nor its size.
_CLASSES = {
    ("PIL.Image", "Image"),
    ("PIL.JpegImagePlugin", "JpegImageFile"),
    ("PIL.PngImagePlugin", "PngImageFile"),
}
_own_crop, _own_transpose = Image.Image.crop, Image.Image.transpose
_ARE_PILLOWS = pixels.is_pillows(_own_crop) and pixels.is_pillows(_own_transpose)
_copied = Scratch()


def planned(image: Any) -> Any:
    """`image` as a `PlannedImage`, or as it is if it can't be one."""
    kind = type(image)
    if (
        (kind.__module__, kind.__name__) in _CLASSES
        and image.mode in _MODES
        and _ARE_PILLOWS
        and (kind.crop, kind.resize, kind.transpose) == (_own_crop, resize.resize, _own_transpose)
    ):
        return PlannedImage(image, range(image.width), range(image.height))
    return image


def real(image: Any) -> Any:
    return image.real() if type(image) is PlannedImage else image


class PlannedImage(Image.Image):
    """Some columns and rows of `source`, or of `resized`, which is a part of it at another size."""

    palette, readonly = None, 0

    def __init__(
        self,
        source: Image.Image,
        columns: range,
        rows: range,
        resized: tuple[Box, Size, int] | None = None,
        is_source: bool = True,
    ) -> None:
        self._source, self._columns, self._rows, self._resized = source, columns, rows, resized
        self._is_source = is_source
        self._mode, self._size, self.info = source.mode, (len(columns), len(rows)), source.info

    def _then(self, columns: range, rows: range, resized: Any = None) -> "PlannedImage":
        self._source.load()  # A damaged file raises here, before the next transform draws.
        return PlannedImage(self._source, columns, rows, resized or self._resized, False)

    def crop(self, box: Any = None) -> Image.Image:
        if box and all(type(edge) is int for edge in box):
            left, top, right, bottom = box
            if 0 <= left < right <= self.width and 0 <= top < bottom <= self.height:
                return self._then(self._columns[left:right], self._rows[top:bottom])
        return self.real().crop(box)

    def transpose(self, method: Any) -> Image.Image:
        if method == Image.Transpose.FLIP_LEFT_RIGHT:
            return self._then(self._columns[::-1], self._rows)
        if method == Image.Transpose.FLIP_TOP_BOTTOM:
            return self._then(self._columns, self._rows[::-1])
        return self.real().transpose(method)

    def resize(self, size: Any, resample: Any = None, *more: Any, **named: Any) -> Image.Image:
        is_a_crop = self._resized is None and self._columns.step == self._rows.step == 1
        if (
            is_a_crop
            and not (more or named)
            and resize.can_run(self.mode, self.size, size, resample)
        ):
            return self._then(range(size[0]), range(size[1]), (self._box, size, int(resample)))
        return self.real().resize(size, resample, *more, **named)

    @property
    def _box(self) -> Box:
        (left, right), (top, bottom) = (sorted((r[0], r[-1])) for r in (self._columns, self._rows))
        return left, top, right + 1, bottom + 1

    def _job(self) -> Resize:
        assert self._resized
        return Resize(self._source, *self._resized, self._columns, self._rows)

    def real(self) -> Image.Image:
        """The image that Pillow would have made. From then on this one stands for that."""
        if self._is_source:
            return self._source
        if self._resized:
            image = resize.image_of(self._job())
        else:
            image = self._source.crop(self._box)
            if self._columns.step < 0:
                image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
            if self._rows.step < 0:
                image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        PlannedImage.__init__(self, image, range(image.width), range(image.height))
        return image

    def as_block(self) -> Block:
        """The pixels as Pillow would hold them. They last until this thread's next image."""
        if self._resized:
            return resize.run(self._job())
        self._source.load()
        (width, height), pixel_bytes = self.size, PIXEL_BYTES[self.mode]
        block = _copied.block(width * height * pixel_bytes)
        pixels.copy_out(self._source, self._box, block.data)
        if -1 in (self._columns.step, self._rows.step):
            grid = np.ndarray((height, width), f"u{pixel_bytes}", block.data)
            grid[:] = grid[:: self._rows.step, :: self._columns.step].copy()
        return block

    # Every other method of an image gets at the pixels through these two.

    im = property(lambda self: self.real().im)

    def load(self) -> Any:
        return self.real().load()
