"""A dataset's length, asked for in the same way on both sides."""

from collections.abc import Sized
from typing import cast

from torch.utils.data import IterableDataset


def length_of(obj: object) -> int | None:
    """None if it has none. torch's loader doesn't ask, so a `__len__` that raises is no error."""
    if not issubclass(type(obj), Sized):
        return None
    try:
        return len(cast(Sized, obj))
    except Exception:  # Wrappers raise all kinds when what they wrap has no length.
        return None


def map_style_length(dataset: object) -> int | None:
    """None for a stream, whose length may take a whole pass to count."""
    return None if isinstance(dataset, IterableDataset) else length_of(dataset)
