"""Seeds a worker that may be given any batch, so that draws repeat exactly where torch's do.

In torch, a batch's draws follow from the states that its worker's generators had at the epoch's
start. Here each generator has a key, which stands for the state that it would have in torch's
worker 0, and a batch seeds it from that key, its own position and its indices. So two passes or two
ranks draw alike if their workers would have started alike and are given the same indices, and
which worker makes a batch doesn't matter.
"""

import hashlib
import os
import pickle
from collections.abc import Callable
from typing import Any

import msgspec

from rpcloader.introspection.object_graph import attributes_of
from rpcloader.net.messages import GeneratorState
from rpcloader.payload.requests import Batch, WorkerSeeds
from rpcloader.torch_compat import torch_internals
from rpcloader.torch_compat.seeding import GLOBAL_GENERATORS, derive_seed, seed_as_worker, seed_each
from rpcloader.usercode.loading.dataset_host import DatasetHost
from rpcloader.usercode.loading.held_generators import digest_of_state

_GLOBALS = ("torch", "numpy", "random")


def find_states(host: DatasetHost, base_seed: int) -> list[GeneratorState]:
    """Starts this process as torch's worker 0. Lists the held generators, and moved global ones."""
    assert host.loader
    seed_as_worker(base_seed, 0)
    held_before, globals_before = set(host.held_generators.digests.values()), _global_digests()
    host.start_worker(0, host.loader.num_workers or 1, base_seed)
    moved = _global_digests().items() - globals_before.items()
    return [
        *(GeneratorState(name, digest, "worker_init_fn") for name, digest in sorted(moved)),
        *host.generator_states(held_before),
    ]


def _global_digests() -> dict[str, int]:
    return {name: digest_of_state(GLOBAL_GENERATORS[name]) for name in _GLOBALS}


class BatchSeeder:
    """Starts its process as one of torch's workers at the first request, and seeds each batch."""

    def __init__(self, host: DatasetHost, index: int, node_workers: int) -> None:
        """`index` is the worker's place among its node's."""
        self._host, self._index, self._node_workers = host, index, node_workers
        self._pickled: bytes | None = None
        self._has_keys = False
        self._global_keys = [0] * len(_GLOBALS)
        self._held: list[tuple[Callable[[int], object], int]] = []
        self._start_error: Exception | None = None

    @property
    def _id_and_count(self) -> tuple[int, int]:
        """The worker's id and `num_workers`. Ids repeat if a node has more workers than that."""
        count = (self._host.loader and self._host.loader.num_workers) or self._node_workers
        return self._index % count, count

    def enter(self, pickled: bytes) -> None:
        """Takes on an epoch's WorkerSeeds. Raises what `worker_init_fn` has raised."""
        if self._start_error:
            raise self._start_error
        if pickled == self._pickled:
            return
        base_seed, keys, shared = pickle.loads(pickled) if pickled else WorkerSeeds(0, {})
        self._host.shared_copies.follow(shared)
        if self._pickled is None:
            self._start(base_seed)
        self._has_keys, keys = keys is not None, keys or {}
        self._global_keys = [keys.get(name, derive_seed(base_seed, name)) for name in _GLOBALS]
        self._held = [
            (seed_one, keys.get(name, derive_seed(base_seed, name)))
            for name, seed_one in self._host.held_generators.seeders.items()
        ]
        self._pickled = pickled

    def _start(self, base_seed: int) -> None:
        worker, count = self._id_and_count
        seed_as_worker(base_seed, worker)
        try:
            self._host.start_worker(worker, count, base_seed + worker)
        except Exception as error:
            self._start_error = error
            raise

    def seed_batch(self, batch: Batch) -> None:
        self.seed(batch, batch.indices, *(batch.places or ())[:1])

    def seed(self, batch: Batch, indices: Any, *part: int | str) -> None:
        """Seeds the generators for a part of the batch, or for all of it if no part is named."""
        self.enter(batch.seeds)
        if not self._has_keys:
            seed = derive_seed(batch.seed, *part) if part else batch.seed
            self._host.reseed(seed)
            torch_internals.set_worker_info(*self._id_and_count, seed, self._host.dataset)
            return
        digest = hashlib.blake2b(_encode((batch.seed, part)) + _bytes_of(indices), digest_size=8)
        seed = int.from_bytes(digest.digest(), "little") >> 1
        for seed_one, key in self._held:
            seed_one(key ^ seed)
        for_torch, for_numpy, for_random = self._global_keys
        seed_each(for_torch ^ seed, for_numpy ^ seed, for_random ^ seed)


def _stable_form(index: Any) -> Any:
    """Reduces an index to what is equal in every process, unlike an address or a set's order."""
    if hasattr(type(index), "tolist"):
        return index.tolist()
    if isinstance(index, slice | range | os.PathLike):
        return str(index)
    return {name: x for name, x in attributes_of(index).items() if isinstance(x, int | float | str)}


_encode = msgspec.msgpack.Encoder(enc_hook=_stable_form, order="deterministic").encode


def _bytes_of(indices: Any) -> bytes:
    try:
        return _encode(indices)
    except (TypeError, OverflowError, UnicodeError):
        return b""  # The batch's position still sets its draws apart from other batches'.
