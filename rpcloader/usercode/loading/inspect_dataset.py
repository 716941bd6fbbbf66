"""Looks into a dataset's attributes, for changes and for the order of its lists."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rpcloader.introspection.object_graph import attributes_of, is_a, nearest_parts
from rpcloader.payload.comparison.checksums import checksum_if_possible, checksum_of_sample

_MAX_COMPARED_ITEMS = 100_000
_MAX_COMPARED_BYTES = 16 << 20
_SLOW_PICKLE_S = 0.05

# An attribute's value and the objects directly in it, and a checksum of all that it holds.
_Outline = tuple[list[object], int | None]


def orders(dataset: object) -> dict[str, tuple[int, int]]:
    """Hashes the items of each list in the dataset twice: in any order, and in their order.

    All nodes hash strings alike. Items that are hashed by their address just never match.
    """
    found = {}
    for path, part in nearest_parts(dataset):
        if type(part) in (list, tuple) and len(part) > 1:
            with contextlib.suppress(Exception):  # The list's items may not be hashable.
                hashes = np.fromiter(map(hash, part), np.int64, len(part))
                found[ascii(path)[1:-1]] = (_hash(np.sort(hashes)), _hash(hashes))
    return found


def _hash(array: Any) -> int:
    return hash(array.tobytes())


class ChangeFinder:
    """Tells which attributes a method has changed. Of a large one, only a sample is compared."""

    def __init__(self, dataset: object) -> None:
        self._dataset = dataset
        # An attribute is judged at first sight, so that its checksums before and after are of the
        # same kind.
        self._is_large: dict[str, bool] = {}

    def outline(self) -> dict[str, _Outline]:
        return {
            name: ([value, *_contents(value)], self._checksum(name, value))
            for name, value in _data_of(self._dataset).items()
        }

    def changed_since(self, before: Mapping[str, _Outline]) -> list[str]:
        after = self.outline()
        return [n for n in sorted({*before, *after}) if not _same(before.get(n), after.get(n))]

    @staticmethod
    def holder_of(result: object, outline: Mapping[str, _Outline]) -> str | None:
        """Returns the name of the attribute that is `result`, or that contains it directly."""
        held = (name for name, (parts, _) in outline.items() if id(result) in map(id, parts))
        return next(held, None)

    def _checksum(self, name: str, value: object) -> int | None:
        if not self._is_large.get(name):
            started = time.process_time()
            checksum = checksum_if_possible(value, _MAX_COMPARED_BYTES)
            is_large = checksum is None or time.process_time() - started > _SLOW_PICKLE_S
            if not self._is_large.setdefault(name, is_large):
                return checksum
        return checksum_of_sample(value)


def _data_of(dataset: object) -> dict[str, object]:
    """Returns the dataset's attributes, and its classes' data under names like "Class.name"."""
    return attributes_of(dataset) | {
        f"{kind.__name__}.{name}": value
        for kind in type(dataset).__mro__
        for name, value in vars(kind).items()
        if not (name.startswith(("__", "_abc_")) or hasattr(type(value), "__get__"))
    }


def _contents(value: Any) -> list[object]:
    if type(value) not in (list, set, dict) or len(value) > _MAX_COMPARED_ITEMS:
        return []
    return [*value, *value.values()] if is_a(value, dict) else [*value]


def _same(before: _Outline | None, after: _Outline | None) -> bool:
    return (
        before is not None
        and after is not None
        and before[1] == after[1]
        and list(map(id, before[0])) == list(map(id, after[0]))
    )


@contextlib.contextmanager
def counting_assignments(dataset: object, counts: Counter[str]) -> Iterator[None]:
    """Counts assignments, since comparing would miss one that gives an attribute its old value."""
    kind: Any = type(dataset)
    own, assign = vars(kind).get("__setattr__"), kind.__setattr__

    def count(instance: object, name: str, value: object) -> None:
        counts[name] += instance is dataset
        assign(instance, name, value)

    kind.__setattr__ = count
    try:
        yield
    finally:
        if own:
            kind.__setattr__ = own
        else:
            del kind.__setattr__
