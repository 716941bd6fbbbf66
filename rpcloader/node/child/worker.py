"""Runs requests, and leaves each result inline or in a region for the supervisor to send."""

import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from rpcloader.cache import node_cache
from rpcloader.errors import RpcLoaderError
from rpcloader.fast import batches, decoded, hooks, switch
from rpcloader.net.messages import (
    INLINE_BYTES,
    Failure,
    HeldResult,
    Part,
    Ready,
    Timing,
    too_large,
)
from rpcloader.node.child.node_host import NodeHost, capture_failure
from rpcloader.node.child.output import OutputForwarder
from rpcloader.node.child.regions import WorkerRegions
from rpcloader.node.child.sample_board import SampleBoard
from rpcloader.node.shared.commands import BecomeWorker, Done, RunAttempt
from rpcloader.payload import requests
from rpcloader.payload.buffers import small_buffers
from rpcloader.payload.buffers.allocators import Bytes
from rpcloader.payload.buffers.palette import PaletteEncoder
from rpcloader.payload.pickling import Payload
from rpcloader.system.vectored_io import write_at
from rpcloader.torch_compat.seeding import derive_seed, seed_all
from rpcloader.usercode.loading.responder import Responder

_SCHEDULER_STATISTICS = "/proc/self/schedstat"
# For a quicker request, reading the kernel's statistics would add noticeably to its time.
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

    def __init__(
        self, host: NodeHost, role: BecomeWorker, failure: Failure | None, output: OutputForwarder
    ) -> None:
        self.regions = WorkerRegions(host, role.max_message_bytes)
        self._host, self._role, self._output = host, role, output
        self._responder = Responder(host, role.worker, role.workers)
        self._palette = PaletteEncoder()
        self._clock = _BlockedClock()
        # A worker that could not start answers every request with the reason.
        self._failure = failure
        if role.fast_paths != "off":
            hooks.install()
        seed_all(derive_seed(*role.seed))

    def run(
        self, run: RunAttempt, unpack: Callable[[], Any], board: SampleBoard | None
    ) -> tuple[Done, list[int]]:
        """Runs one attempt. Returns the report, and the descriptors that go with it."""
        self.regions.begin(run.region)
        self._clock.start()
        started = time.perf_counter()
        done = Done(Ready(run.attempt, _NO_RESULT, Timing()))
        ready, timing = done.ready, done.ready.timing
        try:
            self._carry_out(unpack(), run, done, board)
        except Exception as error:
            ready.result = capture_failure(error)
            ready.result.index, self._host.failed_index = self._host.failed_index, ""
        elapsed_s, done.loaded = time.perf_counter() - started, timing.samples
        if board:
            elapsed_s, done.loaded = elapsed_s - board.waited_s, board.loaded
            board.close()
        timing.fetch_s = elapsed_s - timing.collate_s - timing.pack_s
        timing.blocked_s = self._clock.blocked_s(elapsed_s)
        timing.cache_hits, timing.cache_misses, timing.cache_bytes = node_cache.take_counts()
        timing.decode_hits, timing.decode_misses = decoded.take_counts()
        region = self.regions.finish()
        if region is None:
            return done, []
        done.region, done.region_bytes = region.number, region.size
        done.region_is_new, region.is_new = region.is_new, False
        return done, [os.dup(region.fd)] if done.region_is_new else []

    def _carry_out(
        self, request: object, run: RunAttempt, done: Done, board: SampleBoard | None
    ) -> None:
        responder, ready = self._responder, done.ready
        if isinstance(request, requests.Batch | requests.GetItem | requests.GetItems):
            decoded.begin_unordered_request()
        if self._failure:
            ready.result = self._failure
        elif run.helps:
            if board and isinstance(request, requests.Batch) and request.places:
                load = responder.sample_loader(request)
                board.help(len(request.places), load, self._host.known_to_collate)
        elif isinstance(request, requests.Probe | requests.FindGenerators):
            with self._output.quiet(), node_cache.bypassed(), switch.suspended():
                self._place(responder.answer(request, ready), run, done)
        elif board:
            self._place(responder.answer(request, ready, board.gather), run, done)
        else:
            self._place(self._answer_with_coded_images(request, ready), run, done)

    def _answer_with_coded_images(self, request: object, ready: Ready) -> Payload:
        inner = request.request if isinstance(request, requests.Profiled) else request
        loader, is_stream = self._host.loader, isinstance(inner, requests.Read)
        is_for_a_batch = is_stream or isinstance(inner, requests.Batch)
        if not (loader and is_for_a_batch and self._role.fast_paths == "on"):
            return self._responder.answer(request, ready)
        coder = batches.BatchCoder(loader, is_stream, self._take, self._role.max_message_bytes)
        with batches.coding(self._host, coder):
            return coder.recode(self._responder.answer(request, ready))

    def _place(self, payload: Payload, run: RunAttempt, done: Done) -> None:
        size, limit = payload.size, self._role.max_message_bytes
        if size > limit:
            raise RpcLoaderError(too_large("A result", size, limit))
        if run.may_inline and size <= INLINE_BYTES and not any(b.palette for b in payload.buffers):
            done.ready.result = payload.inline()
            return
        started = time.perf_counter()
        payload, parts = Payload(*small_buffers.join(payload.head, payload.buffers)), []
        for data, float_size, shape, is_array, layout in payload.buffers:
            coded = None
            if run.compress and float_size > 1:
                coded = self._palette.encode(data, float_size, shape, self._take)
            layout, data = coded or (layout, data)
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
            write_at(region.fd, offset, [data.data])
        return offset


_NO_RESULT = Failure("no result", "", b"")
