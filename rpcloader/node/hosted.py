"""The user's dataset inside a template or a worker: the steps that make it, and its uses."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sized
from typing import Any

from torch.utils.data import IterableDataset

from rpcloader.node import importer
from rpcloader.node.regions import Regions
from rpcloader.wire import requests, torch_internals
from rpcloader.wire.codec import pack_result
from rpcloader.wire.digests import digest_of
from rpcloader.wire.lengths import map_style_length
from rpcloader.wire.libraries import library_versions
from rpcloader.wire.messages import Description
from rpcloader.wire.randomness import seed_all

_MAX_COMPARED_ITEMS = 100_000
_MAX_COMPARED_BYTES = 16 << 20
_SLOW_PICKLE_S = 0.05
# What an attribute is and directly contains, and a digest of all that it holds.
_Outline = tuple[list[object], int | None]


class Hosted:
    def __init__(self) -> None:
        self.dataset: Any = None
        self.loader: requests.Serve | None = None
        # Of the request in hand, for the trainer's statistics.
        self.samples = 0
        self.collate_s = 0.0
        self._slow_to_pickle: set[str] = set()

    def apply(self, step: object) -> None:
        # The same on every node, rank and run, so that a split made in a constructor is too.
        seed_all(getattr(step, "seed", 0))
        match step:
            case requests.Environment():
                importer.enter(step)
            case requests.Construct():
                self.dataset = step.dataset(*step.args, **step.kwargs)
                _check_is_dataset(self.dataset, step.dataset)
            case requests.Assign():
                setattr(self.dataset, step.name, step.value)
            case requests.Delete():
                delattr(self.dataset, step.name)
            case requests.CallMethod():
                getattr(self.dataset, step.name)(*step.args, **step.kwargs)
            case requests.Apply():
                step.fn(self.dataset)
            case requests.Shelve():
                requests.shelf[step.key] = self.dataset
            case requests.Serve():
                self.dataset, self.loader = step.dataset, step
            case _:
                raise TypeError(f"not a step: {type(step).__name__}")

    def describe(self) -> Description:
        iterable = isinstance(self.dataset, IterableDataset)
        length = map_style_length(self.dataset)
        return Description(length, iterable, type(self.dataset).__name__, library_versions())

    def start_worker(self, worker: int, workers: int, seed: int) -> None:
        torch_internals.set_worker_info(worker, workers, seed, self.dataset)
        if self.loader and self.loader.worker_init_fn:
            self.loader.worker_init_fn(worker)

    def shard_datapipe(self, stream: int, streams: int) -> None:
        rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        torch_internals.shard_datapipe(self.dataset, streams * ranks, stream * ranks + rank)

    def get_items(self, keys: Any) -> Any:
        get_many = getattr(self.dataset, "__getitems__", None)
        return get_many(keys) if get_many else [self.dataset[key] for key in keys]

    def fetch(self, indices: Any) -> Any:
        assert self.loader
        if not self.loader.batched:
            self.samples = 1
            return self.dataset[indices]
        self.samples = len(indices) if isinstance(indices, Sized) else 1
        return self.get_items(indices)

    def collate(self, samples: Any, regions: Regions | None) -> Any:
        assert self.loader
        started = time.perf_counter()
        if regions:
            regions.collating = threading.get_ident()
        try:
            return self.loader.collate_fn(samples)
        finally:
            if regions:
                regions.collating = None
            self.collate_s = time.perf_counter() - started

    def get_attribute(self, name: str) -> tuple[bool, Any]:
        value = getattr(self.dataset, name)
        is_method = callable(value) and getattr(value, "__self__", None) is self.dataset
        return is_method, None if is_method else value

    def call_method(self, call: requests.CallMethod) -> tuple[Any, list[str]]:
        before = dict(self._outline())
        result = getattr(self.dataset, call.name)(*call.args, **call.kwargs)
        after = dict(self._outline())
        names = sorted({*before, *after})
        return result, [name for name in names if not _same(before.get(name), after.get(name))]

    def _outline(self) -> Iterator[tuple[str, _Outline]]:
        for name, value in getattr(self.dataset, "__dict__", {}).items():
            contents: list[object] = []
            if isinstance(value, list | set | dict) and len(value) <= _MAX_COMPARED_ITEMS:
                contents = [*value, *value.values()] if isinstance(value, dict) else [*value]
            yield name, ([value, *contents], self._digest(name, value))

    def _digest(self, name: str, value: object) -> int | None:
        """None for what is too large to check on every call, or can't be pickled."""
        if name in self._slow_to_pickle:
            return None
        started = time.process_time()
        try:
            packed = pack_result(value)
        except Exception:
            return None
        if time.process_time() - started > _SLOW_PICKLE_S:
            self._slow_to_pickle.add(name)
        return digest_of(packed) if packed.size <= _MAX_COMPARED_BYTES else None


def _check_is_dataset(made: object, maker: Callable[..., Any]) -> None:
    if not hasattr(type(made), "__getitem__") and not isinstance(made, IterableDataset):
        raise TypeError(
            f"{getattr(maker, '__name__', maker)} returned a {type(made).__name__}, not a dataset. "
            "It must return an object with __getitem__, or an IterableDataset."
        )


def _same(before: _Outline | None, after: _Outline | None) -> bool:
    if before is None or after is None:
        return False
    if None not in (before[1], after[1]) and before[1] != after[1]:
        return False
    return list(map(id, before[0])) == list(map(id, after[0]))
