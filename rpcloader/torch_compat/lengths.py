"""A dataset's length, asked for in the same way on both sides."""

from collections.abc import Sized

from torch.utils.data import IterableDataset


def length_of(dataset: object) -> int | None:
    if not isinstance(dataset, Sized):
        return None
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return None  # How wrappers say that what they wrap has no length.


def map_style_length(dataset: object) -> int | None:
    """None for a stream, whose length may take a whole pass to count."""
    return None if isinstance(dataset, IterableDataset) else length_of(dataset)
