"""Looks into a dataset's attributes, for changes and for the order of its lists."""

import contextlib
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch

from rpcloader.wire.digests import digest_if_possible
from rpcloader.wire.tensors import is_ordinary
from rpcloader.wire.variables import is_code

_MAX_COMPARED_ITEMS = 100_000
_MAX_COMPARED_BYTES = 16 << 20
_SAMPLED_ITEMS = 256
_SLOW_PICKLE_S = 0.05
_MAX_WALKED_PARTS = 1000
_MAX_WALKED_ITEMS = 16
_MAX_WALKED_DEPTH = 8

# What an attribute is and directly contains, and a digest of what it holds.
_Outline = tuple[list[object], int | None]


def walk(dataset: object) -> Iterator[tuple[str, object]]:
    """The dataset and its nearest parts, each with its path. Of a long list, the first items."""
    pending, seen = deque([("dataset", dataset, 0)]), {id(dataset)}
    while pending:
        path, part, depth = pending.popleft()
        yield path, part
        for suffix, inner in _parts_of(part) if depth < _MAX_WALKED_DEPTH else ():
            if id(inner) not in seen and len(seen) < _MAX_WALKED_PARTS:
                seen.add(id(inner))
                pending.append((path + suffix, inner, depth + 1))


def _parts_of(part: object) -> Iterator[tuple[str, object]]:
    if isinstance(part, dict):
        return ((f"[{key!r}]", value) for key, value in islice(part.items(), _MAX_WALKED_ITEMS))
    if isinstance(part, list | tuple):
        return ((f"[{index}]", item) for index, item in enumerate(part[:_MAX_WALKED_ITEMS]))
    return ((f".{name}", value) for name, value in list(own_attributes(part).items()))


def own_attributes(part: object) -> dict[str, Any]:
    # By the type, so that no __getattr__ is asked.
    return vars(part) if type(part).__dictoffset__ and not is_code(part) else {}


def orders(dataset: object) -> dict[str, tuple[int, int]]:
    """For each list in the dataset, a hash of its items in any order and one in their order.

    All nodes hash strings alike. Items that are hashed by their address just never match.
    """
    found = {}
    for path, part in walk(dataset):
        if isinstance(part, list | tuple) and len(part) > 1:
            with contextlib.suppress(TypeError):  # Its items can't be hashed.
                hashes = np.fromiter(map(hash, part), np.int64, len(part))
                found[ascii(path)[1:-1]] = (_hash(np.sort(hashes)), _hash(hashes))
    return found


def _hash(array: Any) -> int:
    return hash(array.tobytes())


class ChangeFinder:
    """Tells which attributes a method has changed. Of a large one, it compares a sample."""

    def __init__(self, dataset: object) -> None:
        self._dataset = dataset
        # Decided at first sight, so that the digests before and after are of the same kind.
        self._is_large: dict[str, bool] = {}

    def outline(self) -> dict[str, _Outline]:
        return {
            name: ([value, *_contents(value)], self._digest(name, value))
            for name, value in own_attributes(self._dataset).items()
        }

    def changed_since(self, before: Mapping[str, _Outline]) -> list[str]:
        after = self.outline()
        return [n for n in sorted({*before, *after}) if not _same(before.get(n), after.get(n))]

    def _digest(self, name: str, value: object) -> int | None:
        if not self._is_large.get(name):
            started = time.process_time()
            digest = digest_if_possible(value, _MAX_COMPARED_BYTES)
            is_large = digest is None or time.process_time() - started > _SLOW_PICKLE_S
            if not self._is_large.setdefault(name, is_large):
                return digest
        return digest_if_possible([_sample(part) for _, part in walk(value)], _MAX_COMPARED_BYTES)


def _contents(value: object) -> list[object]:
    if not isinstance(value, list | set | dict) or len(value) > _MAX_COMPARED_ITEMS:
        return []
    return [*value, *value.values()] if isinstance(value, dict) else [*value]


def _sample(part: Any) -> object:
    """Small, and the same while `part` is unchanged."""
    if isinstance(part, list):
        return len(part), [id(item) for item in part[:: 1 + len(part) // _SAMPLED_ITEMS]]
    if isinstance(part, np.ndarray) and part.size:
        return part.flat[:: 1 + part.size // _SAMPLED_ITEMS].tobytes()
    if isinstance(part, torch.Tensor) and is_ordinary(part) and part.numel():
        return part.take(torch.arange(0, part.numel(), 1 + part.numel() // _SAMPLED_ITEMS))
    return len(part) if isinstance(part, dict | set) else id(part)


def _same(before: _Outline | None, after: _Outline | None) -> bool:
    return (
        before is not None
        and after is not None
        and before[1] == after[1]
        and list(map(id, before[0])) == list(map(id, after[0]))
    )


@contextlib.contextmanager
def counting_assignments(dataset: object, counts: Counter[str]) -> Iterator[None]:
    """Comparing would miss an attribute that is given the value that it had."""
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
