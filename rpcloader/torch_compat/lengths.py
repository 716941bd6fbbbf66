"""A dataset's length, asked for in the same way on both sides."""

from collections.abc import Sized
from typing import cast

from torch.utils.data import IterableDataset


def length_of(obj: object) -> int | None:
    """Returns the length, or None. torch's loader doesn't ask, so `__len__` is free to raise."""
    if not issubclass(type(obj), Sized):
        return None
    try:
        return len(cast(Sized, obj))
    except Exception:  # A wrapper may raise anything if what it wraps has no length.
        return None


def map_style_length(dataset: object) -> int | None:
    """Returns the length, or None for a stream, whose length may take a whole pass to count."""
    return None if isinstance(dataset, IterableDataset) else length_of(dataset)
