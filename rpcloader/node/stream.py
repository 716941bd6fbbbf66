"""One worker's passes over an iterable dataset, seeded and batched as torch does it."""

import contextlib
import pickle
import random
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import Any

import cloudpickle
import numpy as np
import torch

from rpcloader.node.hosted import Hosted
from rpcloader.node.regions import Regions
from rpcloader.wire import torch_internals
from rpcloader.wire.codec import Packed, pack_result
from rpcloader.wire.digests import digest_of, extend_chain
from rpcloader.wire.messages import MAX_FRAME_BYTES, Mark
from rpcloader.wire.randomness import global_states, seed_all, set_global_states
from rpcloader.wire.requests import Pass, Seek

_MAX_STATE_BYTES = MAX_FRAME_BYTES // 8
_MAX_CARRIED_ATTRIBUTE_BYTES = 256 << 10


def _is_stateful(obj: object) -> bool:
    return hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict")


def _small_pickle(value: object) -> bytes | None:
    try:
        if pack_result(value).size > _MAX_CARRIED_ATTRIBUTE_BYTES:
            return None
        pickled: bytes = cloudpickle.dumps(value)
    except Exception:
        return None  # An open file or the like, which a new process makes for itself.
    return pickled


class Stream:
    def __init__(self, hosted: Hosted) -> None:
        self._hosted = hosted
        self._items: Iterator[Any] = iter(())
        self._pass: Pass | None = None
        self._ended = False
        self._reads = 0
        self._next_digest: int | None = None
        # Checksums of the dataset's small attributes before the first pass. None: not carried.
        self._pristine: dict[str, int | None] = {}

    def read(self, begin: Pass | None, mark: Mark, regions: Regions) -> Packed:
        """Fills in `mark` even if the dataset raises, as a stream goes on after an error."""
        if begin:
            try:
                self._begin(begin, mark)
            except Exception as error:
                self._ended, mark.digest = True, _digest_of_error(error)
                raise
        if mark.diverged:
            return pack_result(None)
        try:
            packed = self._next_batch(regions)
        except Exception as error:
            self._note(_digest_of_error(error), mark)
            raise
        if packed is not None:
            self._note(digest_of(packed), mark)
            return packed
        assert self._pass
        mark.ended, mark.diverged = True, self._next_digest is not None
        if self._pass.continued:
            mark.carry_at_end = self._carry(mark)
        return pack_result(None)

    def _note(self, digest: int, mark: Mark) -> None:
        mark.digest = digest
        mark.diverged = self._next_digest not in (None, digest)
        self._next_digest = None
        mark.state = self._state()

    def _begin(self, begin: Pass, mark: Mark) -> None:
        self._catch_up(begin.earlier_reads)
        is_first, self._pass, self._reads = self._pass is None, begin, 0
        dataset = self._hosted.dataset
        self._ended = False
        if is_first:
            self._start_process(begin)
        if begin.reseed is not None:
            seed_all(begin.reseed)
        if begin.continued:
            mark.carry_at_start = self._carry(mark)
        torch_internals.seed_datapipe(dataset, begin.shared_seed)
        state = pickle.loads(begin.seek.state) if begin.seek.state else {}
        if "dataset" in state:
            dataset.load_state_dict(state["dataset"])
        self._items = iter(dataset)
        if "iterator" in state:
            self._items.load_state_dict(state["iterator"])
        if state:
            self._ended = state["ended"]
            set_global_states(state["generators"])
        mark.diverged = not self._skip(begin.seek)
        self._reads = begin.position
        self._next_digest = begin.seek.next_digest

    def _catch_up(self, reads: int) -> None:
        """Does the reads that were cancelled, so that timing can't decide what comes next."""
        while self._pass and not self._ended and self._reads < reads:
            with contextlib.suppress(Exception):  # Nobody wants these batches, or their errors.
                self._next_batch(None)

    def _start_process(self, begin: Pass) -> None:
        hosted, seed = self._hosted, begin.base_seed + begin.stream
        random.seed(seed)
        torch.manual_seed(seed)
        np.random.seed(torch_internals.numpy_worker_seed(begin.base_seed, begin.stream))
        hosted.shard_datapipe(begin.stream, max(1, begin.streams))
        if begin.streams:
            hosted.start_worker(begin.stream, begin.streams, seed)
        if not begin.continued:
            return
        attributes = getattr(hosted.dataset, "__dict__", {})
        for name, value in attributes.items():
            pickled = _small_pickle(value)
            self._pristine[name] = None if pickled is None else zlib.crc32(pickled)
        if begin.carry:
            generators, changed = pickle.loads(begin.carry)
            for name, (pristine, pickled) in changed.items():
                # Otherwise the trainer has given it a new value since, which wins.
                if self._pristine.get(name, 0) == pristine:
                    attributes[name] = pickle.loads(pickled)
            set_global_states(generators)

    def _carry(self, mark: Mark) -> bytes:
        """What earlier passes left in this process, for another process to go on from."""
        changed = {}
        for name, value in getattr(self._hosted.dataset, "__dict__", {}).items():
            pristine = self._pristine.get(name, 0)
            pickled = None if pristine is None else _small_pickle(value)
            if pickled is not None and zlib.crc32(pickled) != pristine:
                changed[name] = (pristine, pickled)
        mark.carried = tuple(changed)
        return pickle.dumps((global_states(), changed))

    def _state(self) -> bytes | None:
        dataset, state = self._hosted.dataset, {}
        if _is_stateful(dataset):
            state["dataset"] = dataset.state_dict()
        if self._items is not dataset and _is_stateful(self._items):
            state["iterator"] = self._items.state_dict()  # type: ignore[attr-defined]
        if not state:
            return None
        pickled: bytes = cloudpickle.dumps(
            {**state, "ended": self._ended, "generators": global_states()}
        )
        return pickled if len(pickled) <= _MAX_STATE_BYTES else None

    def _skip(self, seek: Seek) -> bool:
        """Makes delivered batches again, and says whether they came out the same."""
        chain = seek.chain_before
        for count in range(seek.skip):
            try:
                packed = self._next_batch(None)
            except Exception as error:
                digest = _digest_of_error(error)
            else:
                if packed is None:
                    return False
                digest = digest_of(packed)
            if count == 0 and seek.first_digest not in (None, digest):
                return False
            chain = extend_chain(chain, digest)
        return chain == seek.chain_after

    def _next_batch(self, regions: Regions | None) -> Packed | None:
        hosted, loader = self._hosted, self._hosted.loader
        assert loader
        if self._ended:
            return None
        self._reads += 1
        wanted = loader.batch_size or 1
        samples = list(islice(self._items, wanted))
        self._ended = len(samples) < wanted
        if not samples or (self._ended and loader.drop_last):
            return None
        hosted.samples = len(samples)
        return pack_result(hosted.collate(samples if loader.batched else samples[0], regions))


def _digest_of_error(error: Exception) -> int:
    return zlib.crc32(type(error).__qualname__.encode())
