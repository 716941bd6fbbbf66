"""Runs requests, and leaves each result inline or in a region for the supervisor to send."""

import os
import time
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from rpcloader.errors import RpcLoaderError
from rpcloader.net.messages import (
    INLINE_BYTES,
    Failure,
    HeldResult,
    Part,
    Ready,
    StreamReport,
    Timing,
    too_large,
)
from rpcloader.node.child.dataset_host import DatasetHost, capture_failure
from rpcloader.node.child.probe import fingerprint
from rpcloader.node.child.regions import WorkerRegions
from rpcloader.node.child.stream_reader import StreamReader
from rpcloader.node.shared.commands import BecomeWorker, Done, RunAttempt
from rpcloader.payload import exceptions, requests
from rpcloader.payload.allocators import Bytes
from rpcloader.payload.palette import PaletteEncoder
from rpcloader.payload.pickling import Payload, pack_result
from rpcloader.torch_compat import torch_internals
from rpcloader.torch_compat.seeding import derive_seed, seed_all

_SCHEDULER_STATISTICS = "/proc/self/schedstat"
# Below this, asking the kernel why a request took so long would cost a noticeable share of it.
_WORTH_EXPLAINING_S = 0.002


class _BlockedClock:
    """Tells time spent waiting for storage from time spent running or waiting for a CPU."""

    def __init__(self) -> None:
        exists = os.path.exists(_SCHEDULER_STATISTICS)
        self._statistics = os.open(_SCHEDULER_STATISTICS, os.O_RDONLY) if exists else None
        self._before: float | None = None
        self._requests_are_slow = True

    def _occupied_s(self) -> float:
        queued_ns = int(os.pread(self._statistics, 64, 0).split()[1]) if self._statistics else 0
        return time.process_time() + queued_ns / 1e9

    def start(self) -> None:
        self._before = self._occupied_s() if self._requests_are_slow else None

    def blocked_s(self, elapsed_s: float) -> float:
        self._requests_are_slow = elapsed_s > _WORTH_EXPLAINING_S
        if self._before is None:
            return 0.0
        return max(0.0, elapsed_s - (self._occupied_s() - self._before))


class Worker:
    """Answers one attempt at a time. An exception is an answer too, and the worker goes on."""

    def __init__(self, host: DatasetHost, role: BecomeWorker, failure: Failure | None) -> None:
        self.regions = WorkerRegions(role.max_message_bytes)
        self._host = host
        self._role = role
        self._stream = StreamReader(host)
        self._palette = PaletteEncoder()
        self._clock = _BlockedClock()
        # A worker that could not start answers every request with the reason.
        self._failure = failure
        seed = derive_seed(*role.seed)
        seed_all(seed)
        if failure is None and host.loader and role.worker is not None:
            try:
                host.start_worker(role.worker, role.workers, seed)
            except Exception as error:
                self._failure = capture_failure(error)

    def run(self, run: RunAttempt, unpack: Callable[[], Any]) -> tuple[Done, list[int]]:
        """The report, and the descriptors that go with it."""
        host = self._host
        host.samples, host.collate_s = 0, 0.0
        self.regions.begin(run.region)
        self._clock.start()
        started = time.perf_counter()
        ready = Ready(run.attempt, _NO_RESULT, Timing())
        done = Done(ready)
        try:
            request = unpack()
            if self._failure:
                ready.result = self._failure
            else:
                self._place(self._answer(request, ready), run, done)
        except Exception as error:
            ready.result = capture_failure(error)
        request = None
        timing, elapsed_s = ready.timing, time.perf_counter() - started
        timing.samples, timing.collate_s = host.samples, host.collate_s
        timing.fetch_s = elapsed_s - timing.collate_s - timing.pack_s
        timing.blocked_s = self._clock.blocked_s(elapsed_s)
        region = self.regions.finish()
        if region is None:
            return done, []
        done.region, done.region_bytes, done.region_is_new = (
            region.number,
            region.size,
            region.is_new,
        )
        region.is_new = False
        return done, [os.dup(region.fd)] if done.region_is_new else []

    def _answer(self, request: object, ready: Ready) -> Payload:
        host, detach = self._host, False
        match request:
            case requests.Batch():
                self._seed(request.seed)
                result = host.collate(host.fetch(request.indices), self.regions)
            case requests.TrySample():
                self._seed(request.seed)
                host.fetch([request.index])
                result, host.samples = None, 0
            case requests.Read():
                ready.stream_report = StreamReport()
                return self._stream.read(request.begin, ready.stream_report, self.regions)
            case requests.Call():
                started = time.perf_counter()
                result = request.fn(*request.args, **request.kwargs)
                ready.timing.call_s = time.perf_counter() - started
                detach = request.detach_result
            case requests.GetItem():
                host.reseed(request.seed)
                result, host.samples = host.dataset[request.key], 1
            case requests.GetItems():
                host.reseed(request.seed)
                result, host.samples = host.get_items(request.keys), len(request.keys)
            case requests.Length():
                result = len(host.dataset)
            case requests.GetAttribute():
                result = host.get_attribute(request.name)
            case requests.CallMethod():
                seed_all(request.seed)
                result = host.call_method(request)
            case requests.Probe():
                encoded = msgspec.msgpack.encode(fingerprint(host, request))
                host.samples = 0
                return Payload(encoded)
            case _:
                raise TypeError(f"not a request: {type(request).__name__}")
        try:
            return pack_result(result, detach=detach)
        except Exception as error:
            exceptions.blame_result(error, result, pack_result)
            raise

    def _seed(self, seed: int) -> None:
        self._host.reseed(seed)
        role = self._role
        torch_internals.set_worker_info(role.worker or 0, role.workers, seed, self._host.dataset)

    def _place(self, payload: Payload, run: RunAttempt, done: Done) -> None:
        size, limit = payload.size, self._role.max_message_bytes
        if size > limit:
            raise RpcLoaderError(too_large("A result", size, limit))
        if run.may_inline and size <= INLINE_BYTES:
            done.ready.result = payload.inline()
            return
        started = time.perf_counter()
        parts = []
        for data, float_size, shape, is_array in payload.buffers:
            coded = None
            if run.compress and float_size > 1:
                coded = self._palette.encode(data, float_size, shape, self._take)
            layout, data = coded or (None, data)
            parts.append(Part(len(data), layout, is_array))
            done.part_offsets.append(self._store(data))
        head = payload.head if run.may_inline and len(payload.head) <= INLINE_BYTES else None
        if head is None:
            done.head_offset = self._store(np.frombuffer(payload.head, np.uint8))
        done.ready.result = HeldResult(head, len(payload.head), parts)
        done.ready.timing.pack_s = time.perf_counter() - started

    def _take(self, size: int) -> Bytes:
        return self.regions.ensure().take(size)

    def _store(self, data: Bytes) -> int:
        region = self.regions.ensure()
        offset = region.offset_of(data)
        if offset is None:
            offset = region.reserve(len(data))
            written = 0
            while written < len(data):
                written += os.pwrite(region.fd, data[written:].data, offset + written)
        return offset


_NO_RESULT = Failure("no result", "", b"")
