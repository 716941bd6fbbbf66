"""Tells rounding from a real difference between two machines' arrays, from an excerpt of each.

Another CPU's kernels move floats by a few parts in ten thousand, move about a sixth of a resized
image's bytes by one, and flip one pixel in a million of a rotated mask. A difference of that size
must raise no alarm. Small arrays of whole numbers, and rows of them such as tokens, stay exact.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rpcloader.net.messages import Excerpt

# Where 64-bit Linux puts a process's objects. Some libraries note an object's id() in each sample.
ADDRESSES = range(1 << 46, 1 << 48, 8)
_EXCERPT_ITEMS = 1024
_MIN_IMAGE_ITEMS = 192
# An image of whole numbers with no more values than this is taken for a mask of class labels.
_MAX_CLASSES = 24
# The errors allowed, as shares of the values' scale: in each number of a small array, and in an
# image on average.
_ROUNDING, _MEAN_ERROR = 1e-3, 2.5e-3
# An outlier is off by more than the first share of the image's scale. The second share of an
# image's values may be outliers.
_OUTLIER, _MAX_OUTLIERS = 0.04, 0.005
# A double may have come from a float, but a large one is more likely a time or an id.
_MAX_DOUBLE_ERROR = 0.5
# The share of an image's bytes that may be off by one.
_MAX_ROUNDED_BYTES = 0.4
# The golden ratio scatters the excerpt, so that it doesn't fall in step with an image's rows.
_PLACES = np.arange(1, _EXCERPT_ITEMS + 1) * 0.6180339887 % 1


def excerpt_of(array: NDArray[Any], epsilon: float = 0.0) -> Excerpt | None:
    """Picks the values to compare, or returns None if the array must be equal bit for bit.

    `epsilon` is that of the floats' original type.
    """
    is_image = array.ndim > 1 and array.size >= _MIN_IMAGE_ITEMS
    kind = array.dtype.kind
    if not array.size or kind not in ("fcbiu" if is_image else "fc"):
        return None
    flat = array.reshape(-1)
    picked = flat if flat.size <= _EXCERPT_ITEMS else flat[(_PLACES * flat.size).astype(int)]
    if kind in "fc":
        epsilon = max(epsilon, float(np.finfo(array.dtype).eps))
        values = np.concatenate([picked.real, picked.imag]) if kind == "c" else picked
        return Excerpt("image" if is_image else "floats", _as_bytes(values), epsilon)
    if len(np.unique(picked)) > _MAX_CLASSES:
        return Excerpt("image", _as_bytes(picked), 0.0) if array.itemsize <= 2 else None
    # A mask's extremes are added, so that an empty mask is told from one with a small object.
    return Excerpt("mask", _as_bytes(np.append(picked, [flat.min(), flat.max()])), 0.0)


def _as_bytes(values: NDArray[Any]) -> bytes:
    return values.astype("<f8").tobytes()


def are_close(ours: Excerpt, theirs: Excerpt) -> bool:
    """Whether two arrays of one shape differ by no more than rounding."""
    one, other = (np.frombuffer(each.values, "<f8") for each in (ours, theirs))
    if ours.kind != theirs.kind:  # Rounding may have added one value too many for a mask.
        return {ours.kind, theirs.kind} == {"mask", "image"} and _are_close_images(
            one[: min(len(one), len(other))], other[: min(len(one), len(other))], 0.0
        )
    if len(one) != len(other):
        return False
    if ours.kind == "mask":
        return bool((one[-2:] == other[-2:]).all() and (one != other).mean() <= _MAX_OUTLIERS)
    is_finite = np.isfinite(one) & np.isfinite(other)
    if not np.array_equal(one[~is_finite], other[~is_finite], equal_nan=True):
        return False
    one, other = one[is_finite], other[is_finite]
    if not one.size:
        return True
    if ours.kind == "image":
        return _are_close_images(one, other, ours.epsilon)
    allowed = max(_ROUNDING, 2 * ours.epsilon) * max(np.abs(one).max(), np.abs(other).max())
    if ours.epsilon == np.finfo(np.float64).eps:
        allowed = min(allowed, _MAX_DOUBLE_ERROR)
    return bool(np.abs(one - other).max() <= allowed)


def _are_close_images(one: NDArray[Any], other: NDArray[Any], epsilon: float) -> bool:
    errors = np.abs(one - other)
    # A dark image's bytes are rounded to the same steps as a bright one's, before any scaling.
    step = 1.01 / 255 if epsilon else 1.0
    if (errors > step).mean() <= _MAX_OUTLIERS and (errors > 0).mean() <= _MAX_ROUNDED_BYTES:
        return True
    if not epsilon:
        return False
    scale = max(np.ptp(one), np.abs(one).max(), np.abs(other).max())
    is_mean_small = errors.mean() <= max(_MEAN_ERROR, epsilon) * scale
    return bool(is_mean_small and (errors > _OUTLIER * scale).mean() <= _MAX_OUTLIERS)
