"""Pillow's resize of 8-bit images, bit for bit, for the part of the result that is wanted."""

import functools
import itertools
import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import PIL
from PIL import Image

from rpcloader.fast import machine_code, pixels, switch
from rpcloader.fast.machine_code import Block, Scratch, kernels
from rpcloader.fast.pixels import PIXEL_BYTES, Box, Size

PATH = "Pillow's resize"
PROFILED_AS = {"run": "resize (fast path)"}

# Pillow premultiplies RGBA and then resizes that as RGBa, so it is served too.
_MODES = PIXEL_BYTES.keys() - {"RGBA"}
# By Pillow's number for a filter, how many pixels it reaches to each side without shrinking.
_RADIUS = {1: 3.0, 2: 1.0, 3: 2.0, 4: 0.5, 5: 1.0}
_BICUBIC = 3
# Some versions of Pillow treat very thin images apart, and for tiny ones a call is all the cost.
_MAX_ASPECT, _MIN_PIXELS, _MAX_PIXELS = 16, 64 * 64, 64 << 20
_STRIP = 32
# Besides the proof on made-up images, the first real one is compared, and one in this many after.
_CHECKED_EVERY = 2000

# Says from the sizes before and after whether the vertical pass comes first. The order changes the
# rounding, and it depends on Pillow's version.
_Order = Callable[[Size, Size], bool]
_ORDERS: tuple[_Order, ...] = (
    lambda old, new: old[1] - new[1] > max(0, 2 * (old[0] - new[0])),
    lambda old, new: False,
)

_own_resize = Image.Image.resize
_first, _second, _small = Scratch(), Scratch(), Scratch()


class Resize(NamedTuple):
    """Crops `source` to `region`, resizes that or a `box` in it, and picks columns and rows."""

    source: Image.Image
    region: Box
    size: Size
    kind: int
    columns: range
    rows: range
    box: tuple[float, ...] | None = None

    def by_pillow(self) -> Image.Image:
        cropped: Any = self.source._new(self.source.im.crop(self.region))
        return _own_resize(cropped, self.size, self.kind, self.box)  # type: ignore[arg-type]


def can_run(mode: str, old: Size, new: Size, kind: Any) -> bool:
    sides = (*old, *new)
    return (
        mode in _MODES
        and isinstance(kind, int)
        and kind in _RADIUS
        and old != new
        and all(type(side) is int and side > 0 for side in sides)
        and _MIN_PIXELS <= max(old[0], new[0]) * max(old[1], new[1]) <= _MAX_PIXELS
        and max(old) <= _MAX_ASPECT * min(old)
        and switch.is_on(PATH)
        and machine_code.is_ready()
        and _proven(mode, kind) is not None
    )


def run(job: Resize) -> Block:
    """The result's pixels, which last until this thread's next call. Ask `can_run` first."""
    proven = _proven(job.source.mode, job.kind)
    assert proven
    order, calls = proven
    result = _compute(job, order)
    if next(calls) % _CHECKED_EVERY == 0 and not _is_pillows(result, job):
        switch.switch_off(PATH, f"it differs from Pillow {PIL.__version__} on an image")
        expected = _expected(job)
        result.data[: expected.size] = expected
    return result


def image_of(job: Resize) -> Image.Image:
    size = len(job.columns), len(job.rows)
    return job.source._new(pixels.copy_in(run(job).data, job.source.mode, size))


def _compute(job: Resize, order: _Order) -> Block:
    left, top, right, bottom = job.region
    width, height, columns, rows = right - left, bottom - top, len(job.columns), len(job.rows)
    pixel_bytes = PIXEL_BYTES[job.source.mode]
    size = max(width, columns) * max(height, rows) * pixel_bytes
    here, there = _first.block(size), _second.block(size)
    pixels.copy_out(job.source, job.region, here.data)

    box = job.box or (0, 0, width, height)
    across = _Axis.of(job.kind, box[0], box[2], job.size[0], job.box is not None)
    down = _Axis.of(job.kind, box[1], box[3], job.size[1], job.box is not None)
    # The two axes' weights, a row of sums, and a strip before and after its pass.
    sizes = [4 * columns * across.width, 4 * rows * down.width, 16 * max(width, columns, _STRIP)]
    sizes += [4 * _STRIP * width, 4 * _STRIP * columns]
    *offsets, total = itertools.accumulate((each + -each % 64 for each in sizes), initial=0)
    small = _small.block(total)
    across_taps, down_taps, sums, turned, blended = (small.address + at for at in offsets)
    kernels["weigh"](across_taps, *across, width, job.columns.start, job.columns.step, columns)
    kernels["weigh"](down_taps, *down, height, job.rows.start, job.rows.step, rows)

    # Pillow clears the spare byte of a pixel that has three bands.
    mask = 0xFFFFFF if job.source.mode in ("RGB", "YCbCr") else 0xFFFFFFFF
    strips = turned, turned, blended, blended, pixel_bytes, mask
    go_across = kernels[f"across{pixel_bytes}"]
    across_weights = across_taps, across.width, columns, sums
    down_weights = down_taps, down.width, rows, sums
    if order((width, height), job.size):
        kernels["down"](here.address, there.address, width * pixel_bytes, *down_weights)
        go_across(there.address, here.address, rows, width, *across_weights, *strips)
    else:
        go_across(here.address, there.address, height, width, *across_weights, *strips)
        kernels["down"](there.address, here.address, columns * pixel_bytes, *down_weights)
    return here


class _Axis(NamedTuple):
    """The arguments of the kernel `weigh` that describe the filter."""

    width: int
    kind: int
    radius: float
    origin: float
    scale: float

    @classmethod
    def of(cls, kind: int, start: float, stop: float, length: int, is_box: bool) -> "_Axis":
        extent = stop - start
        if is_box:  # Pillow holds a box in single precision, and subtracts in it too.
            start, extent = float(np.float32(start)), float(np.float32(stop) - np.float32(start))
        scale = extent / length
        radius = _RADIUS[kind] * max(scale, 1.0)
        # Two numbers come before the weights, which are read four at a time.
        return cls(2 + 2 * math.ceil(radius) + 4, kind, radius, start, scale)


def _expected(job: Resize) -> Any:
    image = job.by_pillow()
    (width, height), pixel_bytes = image.size, PIXEL_BYTES[image.mode]
    data = np.empty(width * height * pixel_bytes, np.uint8)
    pixels.copy_out(image, (0, 0, width, height), data)
    return data.reshape(height, width, -1).take(job.rows, 0).take(job.columns, 1).reshape(-1)


def _is_pillows(result: Block, job: Resize) -> bool:
    expected = _expected(job)
    return np.array_equal(result.data[: expected.size], expected)


@functools.cache
def _proven(mode: str, kind: int) -> "tuple[_Order, itertools.count[int]] | None":
    """The order of passes with which the kernels give what the installed Pillow does, if any."""
    with switch.off_on_error(PATH):
        jobs = _test_jobs(mode, kind)
        for order in _ORDERS:
            if all(_is_pillows(_compute(job, order), job) for job in jobs):
                return order, itertools.count()
        switch.switch_off(PATH, f"it differs from Pillow {PIL.__version__} on test images")
    return None


def _test_jobs(mode: str, kind: int) -> list[Resize]:
    draws = random.Random(0)
    # Each pair is on either side of a change of order.
    sizes = [((30, 31), (26, 23)), ((30, 32), (26, 23)), ((9, 14), (20, 14)), ((9, 15), (20, 14))]
    sizes += [((12, 11), (37, 40)), ((71, 66), (9, 7)), ((25, 60), (25, 13)), ((64, 9), (11, 21))]
    jobs = []
    for number, (old, new) in enumerate(sizes * 2):
        noise = bytearray(draws.randbytes(4 * old[0] * old[1]))
        source = Image.Image()._new(pixels.copy_in(memoryview(noise), mode, old))
        box = (1.3, 0.7, old[0] - 0.4, old[1] - 2.1) if number >= len(sizes) else None
        jobs.append(Resize(source, (0, 0, *old), new, kind, range(new[0]), range(new[1]), box))
    return jobs


@functools.wraps(_own_resize)
def resize(
    self: Image.Image, size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None
) -> Image.Image:
    """Takes the place of `Image.resize`, which gets every call that is at all unusual."""
    kind = _BICUBIC if resample is None else resample
    if reducing_gap is None and type(size) in (tuple, list) and len(size) == 2:
        new, mode, old = (size[0], size[1]), self.mode, self.size
        if (box is None or _is_usual_box(box, old, new)) and can_run(mode, old, new, kind):
            self.load()
            if (self.mode, self.size) == (mode, old):  # Loading changes them for a few formats.
                whole = range(new[0]), range(new[1])
                return image_of(Resize(self, (0, 0, *old), new, int(kind), *whole, box))
    return _own_resize(self, size, resample, box, reducing_gap)


def _is_usual_box(box: Any, old: Size, new: Size) -> bool:
    if type(box) is not tuple or len(box) != 4 or not all(type(n) in (int, float) for n in box):
        return False
    left, top, right, bottom = box
    is_inside = 0 <= left <= right - 1 <= old[0] - 1 and 0 <= top <= bottom - 1 <= old[1] - 1
    # Pillow takes a box of the new size for a crop.
    return is_inside and (round(right - left), round(bottom - top)) != new


def install(_: object) -> None:
    if Image.Image.resize is _own_resize and pixels.is_pillows(_own_resize):
        Image.Image.resize = resize  # type: ignore[method-assign]
