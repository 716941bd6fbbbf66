"""What a dataset costs for each further rank, and for each epoch if it is a plain one."""

import multiprocessing
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from statistics import median

import psutil
import torch
import torch.distributed as dist
from torch.utils.data import ConcatDataset, DataLoader, Dataset, TensorDataset

from benchmarks.bench import Bench
from benchmarks.contenders import local_loader, remote_loader
from benchmarks.cpu import hold_process_to
from benchmarks.processes import family_of
from benchmarks.results import RPCLOADER, TORCH, Row, Table, Target
from benchmarks.servers import Node, Server
from rpcloader import RemoteDataLoader, RemoteDataset

MEMORY = Table("Memory, MB")
CHANGED = Table("An epoch of one batch after the dataset changed, ms", (RPCLOADER, TORCH))
NEW_LOADER = Table("A whole short epoch of a new loader, ms", (RPCLOADER, TORCH))
UNCHANGED = Table("The first batch of an epoch over an unchanged dataset, ms", (RPCLOADER, TORCH))
DATASET_BYTES = 200 << 20
LARGE_BYTES = 1 << 30
RANKS = 8
WAIT_S = 120


def filled(size: int) -> Dataset:
    return TensorDataset(torch.ones(16, size // 16, dtype=torch.uint8))


def ranks(bench: Bench) -> Iterator[Row]:
    """A node's memory for one dataset of 200 MiB, with eight ranks and with one."""
    [server] = bench.servers.launchers([Node()])
    one = f"{RPCLOADER}, one rank"

    def dataset_memory(world_size: int) -> dict[str, float]:
        """Subtract the memory with an empty dataset, which leaves out each rank's processes."""
        full, empty = (_node_mb(bench, server, world_size, size) for size in (DATASET_BYTES, 16))
        return {"mb": full - empty}

    results = bench.compare({RPCLOADER: nullcontext(RANKS), one: nullcontext(1)}, dataset_memory)
    label = f"ranks: a node's dataset memory for {RANKS} ranks"
    yield Row(MEMORY, label, results["mb"], [Target("under", 1.5, one)])


def _node_mb(bench: Bench, server: Server, world_size: int, size: int) -> float:
    context = multiprocessing.get_context("fork")
    loaded, store = context.Barrier(world_size + 1), bench.folder / uuid.uuid4().hex

    def run_rank(rank: int) -> None:
        dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=world_size)
        with RemoteDataset(server.address, filled, size) as dataset:
            loader = RemoteDataLoader(dataset, None, collate_fn=lambda sample: int(sample[0].max()))
            list(loader)
            loaded.wait(WAIT_S)
            loaded.wait(WAIT_S)

    processes = [context.Process(target=run_rank, args=(rank,)) for rank in range(world_size)]
    try:
        for process in processes:
            process.start()
        loaded.wait(WAIT_S)
        used = sum(_proportional_bytes(each) for each in family_of(server.process))
        loaded.wait(WAIT_S)
        for process in processes:
            process.join(WAIT_S)
    finally:
        for process in processes:
            process.kill()
    return used / 1e6


def _proportional_bytes(process: psutil.Process) -> int:
    try:
        return process.memory_full_info().pss
    except psutil.NoSuchProcess:  # A probe's worker may have just ended.
        return 0


class WithEpoch(Dataset):
    def __init__(self) -> None:
        from torchvision.transforms import Normalize

        self.epoch, self.transform = 0, Normalize(0, 1)

    def __len__(self) -> int:
        return 2

    def __getitem__(self, _: int) -> int:
        return self.epoch


def changed(bench: Bench) -> Iterator[Row]:
    """A plain dataset with a torchvision transform, whose epoch number is assigned each time."""
    [server] = bench.servers.launchers([Node()])

    def time_epochs(loader: DataLoader) -> dict[str, float]:
        times = []
        for _ in range(6):
            loader.dataset.epoch += 1
            began = time.perf_counter()
            list(loader)
            times.append(time.perf_counter() - began)
        return {"ms": 1000 * median(times[1:])}

    def join_data_side(_: int) -> None:
        hold_process_to(bench.cores.data)

    local = DataLoader(WithEpoch(), 2, num_workers=1, worker_init_fn=join_data_side)
    contenders = {
        RPCLOADER: RemoteDataLoader(WithEpoch(), 2, workers=server.address),
        TORCH: nullcontext(local),
    }
    results = bench.compare(contenders, time_epochs)
    yield Row(CHANGED, "changed: dataset.epoch", results["ms"], [Target("under", 3, TORCH)])


def newloader(bench: Bench) -> Iterator[Row]:
    """A program that makes a new loader for each epoch, over a dataset that imports torchvision."""
    [server] = bench.servers.launchers([Node(2)])

    def time_new_loaders(make: Callable[..., DataLoader]) -> dict[str, float]:
        times = []
        for _ in range(6):
            dataset = ConcatDataset([WithEpoch()] * 32)
            began = time.perf_counter()
            list(make(dataset, 2, num_workers=2))
            times.append(time.perf_counter() - began)
        return {"ms": 1000 * median(times[1:])}

    def join_data_side(_: int) -> None:
        hold_process_to(bench.cores.data)

    contenders = {
        RPCLOADER: nullcontext(partial(RemoteDataLoader, workers=server.address)),
        TORCH: nullcontext(partial(DataLoader, worker_init_fn=join_data_side)),
    }
    results = bench.compare(contenders, time_new_loaders)
    yield Row(NEW_LOADER, "newloader: 32 batches", results["ms"], [Target("under", 2, TORCH)])


def large(bench: Bench) -> Iterator[Row]:
    """What the trainer takes on top to check an unchanged TensorDataset of 1 GiB."""
    [server] = bench.servers.launchers([Node()])
    dataset = filled(LARGE_BYTES)

    def peak_of_a_later_epoch(loader: Iterable) -> dict[str, float]:
        list(loader)
        _reset_peak()
        before = _peak_kb()
        list(loader)
        return {"mb": (_peak_kb() - before) / 1000}

    loader = RemoteDataLoader(dataset, None, collate_fn=len, workers=server.address)
    results = bench.compare({RPCLOADER: loader}, peak_of_a_later_epoch)
    target = Target("under", LARGE_BYTES / 1e7, why="a tenth of the dataset")
    yield Row(MEMORY, "large: the rise in the trainer's peak", results["mb"], [target])


class Pairs(Dataset):
    """Holds a list of (path, label) pairs under two names, as ImageFolder does."""

    def __init__(self, count: int) -> None:
        # The multiplication scatters the numbers, or the paths would compress too well.
        folders = [f"/data/imagenet21k/train/n{label * 641:08}" for label in range(21_841)]
        labels = list(range(len(folders)))
        self.samples = self.imgs = [
            (f"{folders[label]}/{folders[label][-9:]}_{index * 7919 % 99_991}.JPEG", label)
            for index in range(count)
            for label in [labels[index * len(labels) // count]]
        ]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> int:
        return self.samples[index][1]


def pairs(bench: Bench) -> Iterator[Row]:
    """A plain dataset of a million (path, label) pairs: memory, and an unchanged epoch's start."""
    return _pairs(bench, 1_000_000)


def pairs14(bench: Bench) -> Iterator[Row]:
    """The same with 14 million pairs, as in ImageNet-21k. It needs about 9 GB of memory."""
    return _pairs(bench, 14_000_000)


def _pairs(bench: Bench, count: int) -> Iterator[Row]:
    dataset, own_size = Pairs(count), "the trainer before it has a loader"
    before_mb = psutil.Process().memory_info().rss / 1e6

    def start_an_epoch(loader: Iterable) -> dict[str, float]:
        began = time.perf_counter()
        batches = iter(loader)
        next(batches)
        return {"ms": 1000 * (time.perf_counter() - began)}

    options = {"batch_size": 256, "shuffle": True}
    with remote_loader(bench, Node(), dataset, **options) as loader:
        _reset_peak()
        for _ in range(2):
            start_an_epoch(loader)
        peak_mb = _peak_kb() * 1024 / 1e6
        contenders = {RPCLOADER: loader, TORCH: local_loader(bench, dataset, **options)}
        contenders = {name: nullcontext(each) for name, each in contenders.items()}
        times = bench.compare(contenders, start_an_epoch)["ms"]
    label, memory = f"pairs: {count:,}", {RPCLOADER: [peak_mb], own_size: [before_mb]}
    yield Row(MEMORY, f"{label}, the trainer's peak", memory, [Target("under", 1.5, own_size)])
    yield Row(UNCHANGED, label, times, [Target("under", 2, TORCH)])


def _reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def _peak_kb() -> int:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
