"""The loops over pixels. Run as a script, it compiles them into the object file that it is given.

Only that script imports numba, so a worker pays for neither the import nor the compiling. The
kernels take bare pointers, allocate nothing and never raise, so they run without numba's runtime.

Pillow resizes along one axis and then the other. Each output pixel is a weighted sum of a run of
input pixels, with the weights in 22-bit fixed point, and is rounded to a byte after each axis.
The weights must be computed by the same floating-point operations as Pillow's, in the same order.
"""

import hashlib
import math
import os
import sys
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import binding as llvm

# Pillow's numbers for its filters. Number 5 is Hamming's.
LANCZOS, BILINEAR, BICUBIC, BOX = 1, 2, 3, 4
# Pillow has the constants of Hamming's window in single precision.
HAMMING_BASE, HAMMING_SWING = float(np.float32(0.54)), float(np.float32(0.46))
BITS = 22
# How many rows `across` turns into columns at a time. They should fit the processor's own cache.
STRIP = 32

_Function = Callable[..., Any]
_inner: Callable[[_Function], _Function] = numba.njit(error_model="numpy", forceinline=True)
_i32, _u8 = np.int32, np.uint8


@_inner
def _sinc(x: float) -> float:
    return math.sin(x * math.pi) / (x * math.pi) if x else 1.0


@_inner
def _weight(kind: int, offset: float) -> Any:
    distance = abs(offset)
    if kind == BILINEAR:
        return max(1.0 - distance, 0.0)
    if kind == BICUBIC:
        if distance < 1.0:
            return (1.5 * distance - 2.5) * distance * distance + 1.0
        if distance < 2.0:
            return (((distance - 5.0) * distance + 8.0) * distance - 4.0) * -0.5
        return 0.0
    if kind == BOX:
        return 1.0 if -0.5 < offset <= 0.5 else 0.0
    if kind == LANCZOS:
        return _sinc(offset) * _sinc(offset / 3.0) if -3.0 <= offset < 3.0 else 0.0
    if distance == 0.0 or distance >= 1.0:
        return 0.0 if distance else 1.0
    return _sinc(distance) * (HAMMING_BASE + HAMMING_SWING * math.cos(distance * math.pi))


def weigh(
    taps: Any,
    width: int,
    kind: int,
    radius: float,
    origin: float,
    scale: float,
    length: int,
    first: int,
    step: int,
    count: int,
) -> None:
    """Fills a row of `taps` for each of `count` output pixels, from number `first` on by `step`.

    A row has `width` numbers: the first input pixel, how many there are, and their weights, which
    are followed by zeros. The input has `length` pixels, and `radius` is the filter's reach in it.
    """
    narrowing = 1.0 / max(scale, 1.0)
    for row in range(count):
        centre = origin + (first + row * step + 0.5) * scale
        low = max(int(centre - radius + 0.5), 0)
        high = min(int(centre + radius + 0.5), length)
        total = 0.0
        for pixel in range(low, high):
            total += _weight(kind, (pixel - centre + 0.5) * narrowing)
        at = row * width
        for place in range(width):
            taps[at + place] = 0
        taps[at], taps[at + 1] = min(low, length - 1), max(high - low, 1)
        for pixel in range(low, high):
            share = _weight(kind, (pixel - centre + 0.5) * narrowing)
            share = (share / total if total else share) * (1 << BITS)
            taps[at + 2 + pixel - low] = int(share - 0.5 if share < 0 else share + 0.5)


@_inner
def _rounded(total: Any) -> Any:
    # numba widens every sum to 64 bits. Clamping in 32 bits, before the shift, lets the compiler
    # narrow them all again, and keep twice as many in a vector.
    return _u8(min(max(_i32(total + (1 << BITS - 1)), _i32(0)), _i32(255 << BITS)) >> BITS)


@_inner
def _blend(source: Any, out: Any, size: int, taps: Any, width: int, count: int, sums: Any) -> None:
    """Makes `count` rows of `size` bytes, each a weighted sum of rows, four rows at a time."""
    for row in range(count):
        at, target = row * width, row * size
        first, rows = taps[at], taps[at + 1]
        for done in range(0, rows, 4):
            a, last = (first + done) * size, (first + rows - 1) * size
            b, c, d = min(a + size, last), min(a + 2 * size, last), min(a + 3 * size, last)
            wa, wb = taps[at + done + 2], taps[at + done + 3]
            wc, wd = taps[at + done + 4], taps[at + done + 5]
            if rows <= 2:  # The usual case in enlarging, at half the multiplications.
                for x in range(size):
                    out[target + x] = _rounded(source[a + x] * wa + source[b + x] * wb)
                continue
            if rows == 3:
                for x in range(size):
                    pair = source[a + x] * wa + source[b + x] * wb
                    out[target + x] = _rounded(pair + source[c + x] * wc)
                continue
            if rows == 4:
                for x in range(size):
                    pair = source[a + x] * wa + source[b + x] * wb
                    out[target + x] = _rounded(pair + source[c + x] * wc + source[d + x] * wd)
                continue
            for x in range(size):
                pair = source[a + x] * wa + source[b + x] * wb + (sums[x] if done else 0)
                sums[x] = pair + source[c + x] * wc + source[d + x] * wd
            if done + 4 >= rows:
                for x in range(size):
                    out[target + x] = _rounded(sums[x])


def down(source: Any, out: Any, size: int, taps: Any, width: int, count: int, sums: Any) -> None:
    """The vertical pass."""
    _blend(source, out, size, taps, width, count, sums)


def across(
    source: Any,
    out: Any,
    rows: int,
    length: int,
    taps: Any,
    width: int,
    count: int,
    sums: Any,
    turned: Any,
    turned_bytes: Any,
    blended: Any,
    blended_bytes: Any,
    pixel_size: int,
    mask: int,
) -> None:
    """The horizontal pass, from rows of `length` pixels to rows of `count`.

    Sums of whole rows vectorise and sums along a row don't, so it transposes a strip, blends that
    and transposes it back. `turned` and `blended` are scratch, each given as pixels and as bytes.
    """
    for top in range(0, rows, STRIP):
        # The last strip overlaps the one before, and a low image repeats its last row, so that
        # the compiler knows the length of the inner loops.
        start = max(min(top, rows - STRIP), 0)
        for x in range(length):
            for y in range(STRIP):
                turned[x * STRIP + y] = source[min(start + y, rows - 1) * length + x]
        _blend(turned_bytes, blended_bytes, STRIP * pixel_size, taps, width, count, sums)
        for y in range(min(STRIP, rows)):
            for x in range(count):
                out[(start + y) * count + x] = blended[x * STRIP + y] & mask


def split(pixels: Any, planes: Any, count: int) -> None:
    """Turns pixels of four bytes into a plane for each of the first three."""
    for at in range(count):
        pixel = pixels[at]
        planes[at] = _u8(pixel)
        planes[count + at] = _u8(pixel >> 8)
        planes[2 * count + at] = _u8(pixel >> 16)


def look_up(planes: Any, table: Any, out: Any, channels: int, count: int, step: int) -> None:
    """`step` is 1 if `out` has planes too, and the number of channels if it interleaves them."""
    for channel in range(channels):
        start = channel * (count if step == 1 else 1)
        for at in range(count):
            out[start + at * step] = table[channel * 256 + planes[channel * count + at]]


def differs(planes: Any, table: Any, out: Any, channels: int, count: int, step: int) -> int:
    """Whether `out` is anything but what `look_up` would write there."""
    bits = 0
    for channel in range(channels):
        start = channel * (count if step == 1 else 1)
        for at in range(count):
            bits |= out[start + at * step] ^ table[channel * 256 + planes[channel * count + at]]
    return bits


def _signatures() -> dict[str, tuple[_Function, Any]]:
    """The name of each variant of a kernel ends in the size of its items."""
    whole, real, void, pointer = numba.int64, numba.float64, numba.void, numba.types.CPointer
    raw, ints = pointer(numba.uint8), pointer(numba.int32)
    items = {1: raw, 2: pointer(numba.uint16), 4: pointer(numba.uint32)}
    weights = ints, whole, whole, ints
    found: dict[str, tuple[_Function, Any]] = {
        "weigh": (weigh, void(ints, whole, whole, real, real, real, whole, whole, whole, whole)),
        "down": (down, void(raw, raw, whole, *weights)),
        "split": (split, void(items[4], raw, whole)),
    }
    for size, item in items.items():
        found[f"look_up{size}"] = look_up, void(raw, item, item, whole, whole, whole)
        if size != 1:
            found[f"differs{size}"] = differs, whole(raw, item, item, whole, whole, whole)
        if size != 2:
            scratch = item, raw, item, raw
            signature = void(item, item, whole, whole, *weights, *scratch, whole, whole)
            found[f"across{size}"] = across, signature
    return found


def compile_into(path: str) -> None:
    module = llvm.parse_assembly("")
    for name, (kernel, signature) in _signatures().items():
        compiled = numba.cfunc(signature, error_model="numpy", forceinline=True)(kernel)
        part = llvm.parse_assembly(compiled.inspect_llvm())
        part.get_function(compiled.native_name).name = f"rpcloader_{name}"
        module.link_in(part)
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), opt=3, jit=True
    )
    code = machine.emit_object(module)
    # Whoever finds the file runs it, so it ends in a digest, and gets its name only once written.
    with open(unfinished := f"{path}.part", "wb") as file:
        file.write(code + hashlib.sha256(code).digest())
    os.replace(unfinished, path)


if __name__ == "__main__":
    compile_into(sys.argv[1])
