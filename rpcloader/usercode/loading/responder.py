"""Turns a request into its result, with the seeds that the request gives."""

import time
from collections.abc import Callable
from typing import Any

import msgspec

from rpcloader.net.messages import Ready, StreamReport
from rpcloader.payload import exceptions, requests
from rpcloader.payload.pickling import Payload, pack_result
from rpcloader.torch_compat.seeding import seed_all
from rpcloader.usercode.loading.batch_seeder import BatchSeeder, find_states
from rpcloader.usercode.loading.dataset_host import DatasetHost
from rpcloader.usercode.loading.probe import fingerprint
from rpcloader.usercode.loading.stream_reader import StreamReader
from rpcloader.usercode.loading.tracer import Tracer

# Gets a batch's samples, given their number and a function that loads the one at a place in it.
Gather = Callable[[int, Callable[[int], Any]], list[Any]]


def load_in_turn(count: int, load: Callable[[int], Any]) -> list[Any]:
    return [load(number) for number in range(count)]


class Responder:
    """One worker's use of a dataset. `worker` is its index, or None for a dedicated one."""

    def __init__(self, host: DatasetHost, worker: int | None, workers: int) -> None:
        self._host, self._seeder = host, BatchSeeder(host, worker or 0, workers)
        self._stream = StreamReader(host)
        self._is_warm = False

    def answer(self, request: object, ready: Ready, gather: Gather = load_in_turn) -> Payload:
        """Returns the result, and fills in the rest of `ready` even if the user's code raises."""
        host = self._host
        host.samples, host.collate_s, host.failed_index = 0, 0.0, ""
        try:
            if not isinstance(request, requests.Profiled):
                return self._answer(request, ready, gather)
            if isinstance(request.request, requests.Batch) and not self._is_warm:
                self._warm_up(request.request)
            with Tracer(host) as ready.timing.trace:
                return self._answer(request.request, ready, load_in_turn)
        finally:
            ready.timing.samples, ready.timing.collate_s = host.samples, host.collate_s

    def _answer(self, request: object, ready: Ready, gather: Gather) -> Payload:
        host, detach = self._host, False
        match request:
            case requests.Batch():
                result = self._make_batch(request, gather)
            case requests.TrySample():
                self._fetch(request.batch, load_in_turn)
                result, host.samples = None, 0
            case requests.BeginEpoch():
                self._seeder.enter(request.seeds)
                result = None
            case requests.FindGenerators():
                result = msgspec.msgpack.encode(find_states(host, request.base_seed))
            case requests.Read():
                ready.stream_report = StreamReport()
                return self._stream.read(request, ready.stream_report)
            case requests.FinishPasses():
                result = self._stream.finish_passes(request.abandoned)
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

    def _warm_up(self, batch: requests.Batch) -> None:
        """Loads a sample first, so that a profile leaves out one-time costs such as imports."""
        assert self._host.loader
        self._seeder.seed_batch(batch)
        self._host.fetch(list(batch.indices)[:1] if self._host.loader.batched else batch.indices)

    def _make_batch(self, batch: requests.Batch, gather: Gather) -> Any:
        self._is_warm = True
        samples = self._fetch(batch, gather)
        if batch.places is not None:
            self._seeder.seed(batch, batch.indices, "collate", *batch.places[:1])
        collated = self._host.collate(samples)
        self._host.refuse_shared_writes()
        return collated

    def _fetch(self, batch: requests.Batch, gather: Gather) -> Any:
        host = self._host
        assert host.loader
        if batch.places is not None and host.loader.batched and host.loads_singly:
            self._seeder.enter(batch.seeds)
            host.samples = len(batch.places)
            return gather(host.samples, self.sample_loader(batch))
        self._seeder.seed_batch(batch)
        return host.fetch(batch.indices)

    def sample_loader(self, batch: requests.Batch) -> Callable[[int], Any]:
        """Returns a function that loads one sample by its own seed, so any worker may load any."""
        samples = list(zip(batch.places or (), batch.indices, strict=True))

        def load(number: int) -> Any:
            place, index = samples[number]
            self._seeder.seed(batch, index, place)
            sample = self._host.get_item(index)
            self._host.refuse_shared_writes()  # A helper makes no batch, which would check.
            return sample

        return load
