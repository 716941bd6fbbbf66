"""`loader.profile()`: has the nodes make a few batches under a tracer, apart from any epoch."""

import contextlib
import copy
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset

from rpcloader.payload import requests
from rpcloader.payload.pickling import Payload, pack_request
from rpcloader.torch_compat.generators import restorer_of
from rpcloader.torch_compat.seeding import GLOBAL_GENERATORS, derive_seed
from rpcloader.trainer.client import calls
from rpcloader.trainer.client.deployment import Deployment
from rpcloader.trainer.client.result_queue import unpack
from rpcloader.trainer.epochs.sampling import Loader
from rpcloader.trainer.epochs.skipping import cause_of
from rpcloader.trainer.remote_loader.dataset_versions import LazyDeployment
from rpcloader.trainer.remote_loader.profile_report import LoaderProfile, TracedBatch
from rpcloader.trainer.scheduling.deployment_spec import DatasetRecords
from rpcloader.trainer.scheduling.records import DedicatedWorker, ReceivedResult
from rpcloader.usercode.loading.held_generators import find_generators

_Work = tuple[Payload, DedicatedWorker | None]


def profile(loader: Loader, version: LazyDeployment, batches: int, skips: bool) -> LoaderProfile:
    """With `skips`, the batches that have a bad sample are left out, unless all have one."""
    if type(batches) is not int or batches < 1:
        raise ValueError(f"batches must be a whole number of at least 1; got {batches!r}")
    if isinstance(loader.dataset, IterableDataset):
        work = list(_reads(loader.num_workers, batches))
    else:
        work = _batches(loader, version, batches)
    with contextlib.ExitStack() as stack:
        deployment = version.deployment
        if deployment is None or not deployment.usable:
            # The profile deploys apart, since an epoch's deployment must have that epoch's probes.
            deployment = replace(version, records=DatasetRecords(), imports=None).deploy()
            stack.callback(deployment.close)
        deployment.shared_workers.share(stack)
        stack.callback(deployment.shared_workers.release, stack)
        for worker in {worker for _, worker in work if worker}:
            stack.callback(deployment.close_dedicated, worker)
        return LoaderProfile(list(_trace(deployment, work, loader.timeout, skips)))


def _batches(loader: Loader, version: LazyDeployment, count: int) -> list[_Work]:
    """Draws batches from a copy of the sampler, and restores the generators that it may use."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    try:
        sampler = copy.deepcopy(sampler, {id(loader.dataset): loader.dataset})
    except TypeError as error:
        raise TypeError(
            f"profile() draws from a copy of the sampler, which can't be copied ({error}). Profile "
            "a loader with the same dataset and shuffle=True."
        ) from error
    names = ["__main__", *version.build_steps.modules]
    found = find_generators({}, [sys.modules[name] for name in names if name in sys.modules])
    with contextlib.ExitStack() as undo:
        for generator in (*GLOBAL_GENERATORS.values(), *(each for _, each in found)):
            undo.callback(restorer_of(generator))
        return [
            (_profiled(requests.Batch(derive_seed("profile", position), _listed(indices))), None)
            for position, indices in enumerate(islice(sampler, count))
        ]


def _listed(indices: Any) -> Any:
    return list(indices) if isinstance(indices, Iterator) else indices


def _reads(streams: int, count: int) -> Iterator[_Work]:
    """Yields reads that take each stream from its start, in a process of its own."""
    workers = [DedicatedWorker() for _ in range(max(1, streams))]
    for position in range(count):
        begin = None
        if position < len(workers):
            begin = requests.StreamPass(position, streams, base_seed=0)
        yield _profiled(requests.Read(begin)), workers[position % len(workers)]


def _profiled(request: requests.Batch | requests.Read) -> Payload:
    return pack_request(requests.Profiled(request)).snapshot()


def _trace(
    deployment: Deployment, work: list[_Work], timeout_s: float, skips: bool
) -> Iterator[TracedBatch]:
    deployment.wait_until_started(timeout_s)
    what, failed = "batch {} of the profile".format, 0
    with contextlib.closing(deployment.result_queue(retry_errors=True)) as results:
        outcomes = calls.outcomes_of(deployment, results, work, what, timeout_s)
        for position in range(len(work)):
            asked_at, received, arrived_at = time.time(), next(outcomes), time.time()
            if skips and cause_of(received) and (failed := failed + 1) < len(work):
                continue
            unpack(received, what(position))
            assert isinstance(received, ReceivedResult)
            timing = received.timing
            if timing.samples:  # A read has no samples if its stream had ended.
                yield TracedBatch(received.node, timing, received.transfer_s, asked_at, arrived_at)
