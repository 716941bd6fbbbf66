"""One of torch's workers: its passes over a dataset, seeded and batched as torch does it.

An iterable dataset decides what they hold. With `seeding="worker"`, the trainer sends the indices.
"""

import contextlib
import pickle
import warnings
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

from torch.utils.data import IterableDataset

from rpcloader.errors import RpcLoaderWarning
from rpcloader.introspection.object_graph import attributes_of, is_a, is_stateful, nearest_parts
from rpcloader.net.messages import MAX_FRAME_BYTES, InlinePayload, StreamReport
from rpcloader.payload import reducers
from rpcloader.payload.buffers import plain_batch
from rpcloader.payload.comparison.checksums import checksum_if_possible, checksum_of, extend_chain
from rpcloader.payload.pickling import Payload, pack_result, unpack_request
from rpcloader.payload.requests import AbandonedPass, Read, Seek, StreamPass
from rpcloader.payload.shared_memory import values_at
from rpcloader.torch_compat import torch_internals
from rpcloader.torch_compat.seeding import (
    global_states,
    seed_all,
    seed_as_worker,
    set_global_states,
)
from rpcloader.usercode.loading.dataset_host import DatasetHost
from rpcloader.usercode.loading.probe import fields_of
from rpcloader.usercode.loading.stream_state import PersistentState

_MAX_STATE_BYTES = MAX_FRAME_BYTES // 8


def _load_state(dataset: Any, state: object) -> list[tuple[dict[str, Any], str]]:
    """Returns the attributes that were None and now hold `state`, or a dict in it."""
    holders = [attributes_of(part) for _, part in nearest_parts(dataset)]
    vacant = [(held, name) for held in holders for name, value in held.items() if value is None]
    dataset.load_state_dict(state)
    given = {id(part) for _, part in nearest_parts(state) if is_a(part, dict)}
    return [(held, name) for held, name in vacant if id(held.get(name)) in given]


class StreamReader:
    """Reads one stream, a batch for each request, in a dedicated worker.

    It reports a checksum of each batch. When it takes over from a lost worker, it finds its way
    back to that one's position and uses the checksums to prove that it is the same stream.
    """

    def __init__(self, host: DatasetHost) -> None:
        self._host = host
        self._items: Iterator[Any] = iter(())
        # For a map-style dataset: the requests for the batches that come next.
        self._batches: deque[InlinePayload] = deque()
        # The number of the latest pass that has begun in this process.
        self._number: int | None = None
        # Checksums of the latest batch's fields, if its pickle is of no use for comparing it.
        self._contents: list[int] | None = None
        self._ended = False
        self._reads = 0
        self._next_digest: int | None = None
        self._start_error: Exception | None = None
        self._persistent_state: PersistentState | None = None
        # Where the dataset keeps the state that this pass started from, and that state's checksum.
        self._kept_state: list[tuple[dict[str, Any], str, int | None]] = []

    @property
    def _is_map_style(self) -> bool:
        return not isinstance(self._host.dataset, IterableDataset)

    def read(self, request: Read, stream_report: StreamReport) -> Payload:
        """Reads a batch. It fills in the report even on an error, since the stream goes on."""
        if request.begin:
            try:
                self._begin(request.begin, request.shared, stream_report)
            except Exception as error:
                self._ended, self._start_error = True, error
                stream_report.digest = _checksum_of_error(error)
                raise
        if self._start_error and request.batch:  # Every requested batch must get an answer.
            stream_report.digest = _checksum_of_error(self._start_error)
            raise self._start_error
        self._batches = deque([request.batch] if request.batch else [])
        if stream_report.diverged:
            return pack_result(None)
        try:
            was_ended = self._ended
            payload = self._next_batch(True, request.shared)
            if not was_ended:
                self._host.refuse_shared_writes(is_last=self._ended)
        except Exception as error:
            self._note(_checksum_of_error(error), stream_report)
            stream_report.raised = ascii(error)[:200]
            raise
        if payload is not None:
            self._note(self._checksum_of(payload), stream_report)
            return payload
        stream_report.ended, stream_report.diverged = True, self._next_digest is not None
        self._forget_loaded_state()
        if self._persistent_state:
            stream_report.persistent_at_end, stream_report.persistent_names = (
                self._persistent_state.pack()
            )
        return pack_result(None)

    def _note(self, digest: int, stream_report: StreamReport) -> None:
        stream_report.digest = digest
        stream_report.diverged = self._next_digest not in (None, digest)
        self._next_digest = None
        stream_report.state = self._state()

    def finish_passes(self, abandoned: Sequence[AbandonedPass]) -> bytes | None:
        """Finishes the passes, and returns the state they leave, or None if none has begun here."""
        if self._persistent_state is None:
            return None
        self._catch_up(abandoned)
        return self._persistent_state.pack()[0]

    def _begin(self, begin: StreamPass, shared: bytes, stream_report: StreamReport) -> None:
        if begin.seek.skip:  # `__iter__` must see what it saw before the first skipped batch.
            shared = values_at(begin.shared_changes, begin.position - begin.seek.skip)
        if self._number is None:
            self._start_process(begin, shared)
        self._catch_up(begin.abandoned)
        self._open(begin.number, begin.reseed)
        if self._persistent_state:
            stream_report.persistent_at_start, stream_report.persistent_names = (
                self._persistent_state.pack()
            )
        self._batches = deque(begin.skipped_batches)
        self._host.shared_copies.follow(shared)
        is_restored = self._iterate(begin.shared_seed, begin.seek)
        stream_report.diverged = not (is_restored and self._skip(begin, stream_report))
        self._reads = begin.position
        self._next_digest = begin.seek.next_digest

    def _open(self, number: int, reseed: int | None) -> None:
        self._number, self._reads, self._ended, self._start_error = number, 0, False, None
        if reseed is not None:
            seed_all(reseed)

    def _iterate(self, shared_seed: int, seek: Seek) -> bool:
        """Starts the dataset's iterator. Returns False if the state in `seek` can't be loaded."""
        dataset = self._host.dataset
        torch_internals.seed_datapipe(dataset, shared_seed)
        if seek.state is not None:
            return self._restore(pickle.loads(seek.state), seek)
        if not self._is_map_style:
            self._items = iter(dataset)
        return True

    def _restore(self, state: dict[str, Any], seek: Seek) -> bool:
        """Follows torchdata's order: the dataset's state, iter(), then the iterator's state."""
        dataset = self._host.dataset
        try:
            if "dataset" in state:
                kept = _load_state(dataset, state["dataset"])
                self._kept_state = [(held, n, checksum_if_possible(held[n])) for held, n in kept]
            self._items = iter(dataset)
            if "iterator" in state:
                self._items.load_state_dict(state["iterator"])
        except Exception as error:
            if seek == Seek(seek.state):
                raise  # There is no other way to find the position.
            _warn_of_replay("load_state_dict()", error)
            return False
        self._ended = state["ended"]
        set_global_states(state["generators"])
        return True

    def _forget_loaded_state(self) -> None:
        """Drops a loaded state, from which Hugging Face's streams would start every later pass."""
        while self._kept_state:
            held, name, digest = self._kept_state.pop()
            if checksum_if_possible(held.get(name)) == digest:  # A changed state is in use.
                held[name] = None

    def _catch_up(self, abandoned: Sequence[AbandonedPass]) -> None:
        """Reads as far as each pass was asked to, so that timing can't decide what comes next."""
        for each in abandoned:
            if self._number is not None and each.number < self._number:
                continue
            if each.number != self._number:
                self._open(each.number, each.reseed)
                self._host.shared_copies.follow(values_at(each.shared_changes, 0))
                self._iterate(each.shared_seed, Seek(each.state))
                self._reads = each.reads_before_state
            self._batches = deque(each.batches[self._reads :])
            while not self._ended and self._reads < each.reads:
                with contextlib.suppress(Exception):  # Nobody wants these batches, or their errors.
                    self._next_batch(False, values_at(each.shared_changes, self._reads))
            self._forget_loaded_state()

    def _start_process(self, begin: StreamPass, shared: bytes) -> None:
        host = self._host
        seed_as_worker(begin.base_seed, begin.stream)
        host.shard_datapipe(begin.stream, max(1, begin.streams))
        host.shared_copies.follow(shared)
        if begin.streams:
            host.start_worker(begin.stream, begin.streams, begin.base_seed + begin.stream)
        if begin.continued:
            with host.shared_copies.as_built():
                self._persistent_state = PersistentState(host)
            if begin.persistent_state:
                # If batches are made again, comparing them shows whether a missing part matters.
                is_unproved = begin.must_be_exact and not (begin.seek.skip or begin.seek.state)
                self._persistent_state.unpack(begin.persistent_state, must_be_whole=is_unproved)

    def _state(self) -> bytes | None:
        """Pickles the dataset's and its iterator's `state_dict`, if they have one.

        A dataset that is its own iterator counts as the iterator, which iter() may rewind.
        """
        if self._is_map_style:
            return None
        dataset, items = self._host.dataset, self._items
        holders: dict[str, Any] = {"iterator": items} | (
            {} if items is dataset else {"dataset": dataset}
        )
        try:
            state = {role: each.state_dict() for role, each in holders.items() if is_stateful(each)}
            if not state:
                return None
            state |= {"ended": self._ended, "generators": global_states()}
            pickled = reducers.dumps(state)
        except Exception as error:  # torch never asks for a state, so this must not end the run.
            _warn_of_replay("state_dict()", error)
            return None
        return pickled if len(pickled) <= _MAX_STATE_BYTES else None

    def _skip(self, begin: StreamPass, stream_report: StreamReport) -> bool:
        """Makes delivered batches again, and says whether they came out the same."""
        seek, chain = begin.seek, begin.seek.chain_before
        for count in range(seek.skip):
            shared = values_at(begin.shared_changes, begin.position - seek.skip + count)
            try:
                payload = self._next_batch(False, shared)
            except Exception as error:
                digest, stream_report.raised = _checksum_of_error(error), ascii(error)[:200]
            else:
                if payload is None:
                    return False
                digest = self._checksum_of(payload)
            if count == 0 and seek.first_digest not in (None, digest):
                return False
            if count >= seek.unchecked:
                chain = extend_chain(chain, digest)
        return chain == seek.chain_after

    def _next_batch(self, will_be_sent: bool, shared: bytes) -> Payload | None:
        host, loader = self._host, self._host.loader
        assert loader
        if self._ended:
            return None
        self._reads += 1
        host.shared_copies.follow(shared)
        if self._is_map_style:
            return self._next_requested_batch(will_be_sent)
        samples: list[Any] = []
        try:
            # Like torch, we only call next(). A for loop would call __iter__, which may rewind.
            while len(samples) < (loader.batch_size or 1):
                samples.append(next(self._items))
        except StopIteration:
            self._ended = True
        if not samples or (self._ended and loader.drop_last):
            return None
        host.samples = len(samples)
        return pack_result(host.collate(samples if loader.batched else samples[0], will_be_sent))

    def _next_requested_batch(self, will_be_sent: bool) -> Payload | None:
        if not self._batches:
            self._ended = True
            return None
        request = self._batches.popleft()
        indices = unpack_request(request.head, request.buffers).indices
        batch = self._host.collate(self._host.fetch(indices), will_be_sent)
        payload = pack_result(batch)
        # A pickle may hold objects' addresses, so a pickled batch is compared by its fields.
        is_pickle = not payload.head.startswith(plain_batch.PREFIX)
        self._contents = [each.contents for each in fields_of(batch, "")] if is_pickle else None
        return payload

    def _checksum_of(self, latest: Payload) -> int:
        return (
            checksum_of(latest)
            if self._contents is None
            else reduce(extend_chain, self._contents, 0)
        )


def _checksum_of_error(error: Exception) -> int:
    return zlib.crc32(type(error).__qualname__.encode())


def _warn_of_replay(method: str, error: Exception) -> None:
    warnings.warn(
        f"the stream's {method} failed with {type(error).__name__}: {error}. After a fault or a "
        "resume it is replayed from the start of its epoch instead, which takes longer.",
        RpcLoaderWarning,
        stacklevel=1,
    )
