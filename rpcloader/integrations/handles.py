"""Tells whether a dataset is a RemoteDataset or wraps one, without pickling it."""

from collections.abc import Iterator

from torch.utils.data import Dataset

from rpcloader.trainer.recipe import Handle


def holds_handle(dataset: object) -> bool:
    pending, seen = [dataset], set()
    while pending:
        current = pending.pop()
        if isinstance(current, Handle):
            return True
        if id(current) not in seen:
            seen.add(id(current))
            pending.extend(_inner_datasets(current))
    return False


def _inner_datasets(dataset: object) -> Iterator[object]:
    for value in getattr(dataset, "__dict__", {}).values():
        if type(value) in (list, tuple, dict):
            # Judged by its first item, since it may as well be a million samples.
            items = value.values() if type(value) is dict else value
            if isinstance(next(iter(items), None), Dataset):
                yield from items
        elif isinstance(value, Dataset) or hasattr(type(value), "__getitem__"):
            yield value
