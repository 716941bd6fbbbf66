"""Tells whether a dataset is a RemoteDataset or wraps one, without pickling it."""

from torch.utils.data import Dataset

from rpcloader.introspection.object_graph import Parts, data_parts, is_a, walk
from rpcloader.trainer.client.building import Handle

_MAX_DEPTH = 64
_MAX_PARTS = 100_000


def holds_handle(dataset: object) -> bool:
    parts = walk(dataset, "dataset", _possible_datasets, _MAX_DEPTH, _MAX_PARTS)
    return any(is_a(part, Handle) for _, part in parts)


def _possible_datasets(holder: object) -> Parts:
    if type(holder) not in (list, tuple, dict):
        return (found for found in data_parts(holder, 0) if _may_be_dataset(found[1]))
    # Only the first item decides whether to search a container, as it may hold a million samples.
    if any(is_a(item, Dataset) for _, item in data_parts(holder, 1)):
        return data_parts(holder, _MAX_PARTS)
    return iter(())


def _may_be_dataset(value: object) -> bool:
    return is_a(value, Dataset) or hasattr(type(value), "__getitem__")
