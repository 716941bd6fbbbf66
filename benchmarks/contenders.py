"""Opens rpcloader, torch's loader and RPCDataloader on one workload, with default options."""

import gc
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from rpcdataloader import RPCDataloader, RPCDataset
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler

import rpcloader
from benchmarks.bench import Bench
from benchmarks.cpu import hold_process_to
from benchmarks.datasets import LONG_EPOCH, SLOWDOWN_VARIABLE
from benchmarks.processes import STOP_TIMEOUT_S
from benchmarks.results import RPCDATALOADER, RPCLOADER, TORCH
from benchmarks.servers import Node, Server

# torch warns of too many workers for the trainer's one core, but they run on the other core.
warnings.filterwarnings("ignore", message="This DataLoader will create")


@dataclass(frozen=True)
class Workload:
    dataset: Callable[[], Dataset]
    batch_size: int
    nodes: Sequence[Node] = (Node(),)


def long_epochs(dataset: Dataset, batch_size: int | None) -> dict[str, Any]:
    """Return a loader's options for epochs that outlast a turn, as a real dataset's would.

    An epoch is one shuffled pass over the samples after another.
    """
    if isinstance(dataset, IterableDataset):
        return {"batch_size": batch_size}
    return {"batch_size": batch_size, "sampler": RandomSampler(dataset, num_samples=LONG_EPOCH)}


def local_loader(bench: Bench, dataset: Dataset, **options: Any) -> DataLoader:
    """Return torch's loader, with one worker on the data side."""
    join = partial(_join_data_side, bench.cores.data, [1])
    return DataLoader(dataset, num_workers=1, worker_init_fn=join, **options)


@contextmanager
def remote_loader(bench: Bench, node: Node, dataset: Dataset, **options: Any) -> Iterator[Iterable]:
    """Open rpcloader's loader on a plain dataset, with the arguments that torch's gets."""
    [launcher] = bench.servers.launchers([node])
    with rpcloader.RemoteDataLoader(
        dataset, num_workers=1, workers=launcher.address, **options
    ) as loader:
        yield loader


@contextmanager
def open_rpcloader(
    bench: Bench,
    workload: Workload,
    *,
    launchers: Sequence[Server] | None = None,
    compress: bool | str = "auto",
    encrypt: bool | None = None,
    **loader_options: Any,
) -> Iterator[Iterable]:
    addresses = [server.address for server in launchers or bench.servers.launchers(workload.nodes)]
    with (
        # Wait for every node, or the first round would time a smaller pool.
        rpcloader.WorkerPool(
            addresses, min_nodes=len(addresses), compress=compress, encrypt=encrypt
        ) as pool,
        rpcloader.RemoteDataset(pool, workload.dataset) as dataset,
        rpcloader.RemoteDataLoader(
            dataset, workload.batch_size, shuffle=True, **loader_options
        ) as loader,
    ):
        yield loader


@contextmanager
def open_torch(bench: Bench, workload: Workload, **loader_options: Any) -> Iterator[Iterable]:
    slowdowns = [node.slowdown for node in workload.nodes for _ in range(node.workers)]
    yield DataLoader(
        workload.dataset(),
        workload.batch_size,
        shuffle=True,
        num_workers=len(slowdowns),
        worker_init_fn=partial(_join_data_side, bench.cores.data, slowdowns),
        **loader_options,
    )


def _join_data_side(cores: Sequence[int], slowdowns: Sequence[float], worker_id: int) -> None:
    hold_process_to(cores)
    os.environ[SLOWDOWN_VARIABLE] = str(slowdowns[worker_id])


@contextmanager
def open_rpcdataloader(bench: Bench, workload: Workload) -> Iterator[Iterable]:
    servers = bench.servers.rpcdataloader_workers(workload.nodes)
    # RPCDataloader deals batches to addresses in turn, so we list a node once for each worker.
    addresses = [
        server.address
        for server, node in zip(servers, workload.nodes, strict=True)
        for _ in range(node.workers)
    ]
    dataset = RPCDataset(addresses, workload.dataset)
    try:
        yield RPCDataloader(dataset, workload.batch_size, shuffle=True)
    finally:
        _release(dataset)


def _release(dataset: RPCDataset) -> None:
    """Wait for the threads in which RPCDataloader frees a dataset, while its servers are up."""
    earlier_threads = set(threading.enumerate())
    dataset.rrefs.clear()
    gc.collect()
    for thread in set(threading.enumerate()) - earlier_threads:
        thread.join(STOP_TIMEOUT_S)


OPENERS = {RPCLOADER: open_rpcloader, TORCH: open_torch, RPCDATALOADER: open_rpcdataloader}


def loaders(
    bench: Bench, workload: Workload, names: Iterable[str] = OPENERS
) -> dict[str, AbstractContextManager[Iterable]]:
    """Return contenders for `Bench.compare`. Nothing starts until one is entered."""
    return {name: OPENERS[name](bench, workload) for name in names}
