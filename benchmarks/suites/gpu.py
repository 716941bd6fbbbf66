"""How long a GPU waits for its batches.

Idle time is what a step takes beyond the same step on a batch that is already on the device and
normalised. So it counts copying and normalising too, wherever they fail to overlap with the step.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import repeat

import torch
from torch import nn
from torch.utils.data import Dataset

from benchmarks import datasets, files
from benchmarks.bench import Bench, Skipped
from benchmarks.consume import FEWEST_BATCHES, Batch, for_at_least, stream
from benchmarks.contenders import Workload, open_rpcloader, open_torch
from benchmarks.cpu import Cores, wait_until_children_rest
from benchmarks.results import RPCLOADER, TORCH, Row, Table, Target
from benchmarks.servers import Node

TORCH_FLOAT32 = f"{TORCH}, normalised on the CPU"
# This control has the same cores and no socket. If it idles too, the machine is too slow.
TORCH_ALL_CORES = f"{TORCH}, with the node's cores"
COLUMNS = (RPCLOADER, TORCH, TORCH_FLOAT32, TORCH_ALL_CORES)
GPU_IDLE = Table("Share of the GPU's time spent waiting for data, %", COLUMNS, ratios=False)
GPU_RATE = Table("Training on the GPU, samples/s", COLUMNS)
LOADER_RATE = Table("Loading onto the GPU with no training, samples/s", COLUMNS)
BATCH_SIZE = 128
WARM_UP_STEPS = 8

Step = Callable[[Batch], None]


def gpu(bench: Bench) -> list[Row]:
    """ResNet-50's idle time, with two cores for the trainer and the rest a node. Needs a GPU."""
    if not torch.cuda.is_available():
        raise Skipped("there is no CUDA GPU")
    if not bench.cores.spare:
        raise Skipped("it needs two cores for the trainer and more for the data node")
    from torchvision.models import resnet50  # It is slow to import, and needed nowhere else.

    cores = Cores(trainer=bench.cores.trainer + bench.cores.data, data=bench.cores.spare)
    label = (
        f"gpu: ResNet-50 on {torch.cuda.get_device_name()}; JPEGs in batches of {BATCH_SIZE}; "
        f"2 cores and a node of {len(cores.data)}"
    )
    with bench.on(cores) as wide:
        model = resnet50(num_classes=datasets.CLASSES)
        return compare_feeding(wide, label, model, torch.device("cuda"))


def compare_feeding(bench: Bench, label: str, model: nn.Module, device: torch.device) -> list[Row]:
    root = str(files.photos(bench.folder))
    uint8, float32 = partial(datasets.jpegs, root, normalised=False), partial(datasets.jpegs, root)
    # The cache is off, since the few files stand for a dataset that is far too large for it.
    remote = Workload(uint8, BATCH_SIZE, [Node(len(bench.cores.data), cache_bytes=0)])
    alone = replace(bench, cores=replace(bench.cores, data=bench.cores.trainer))
    contenders = {
        RPCLOADER: open_rpcloader(bench, remote, device=device, device_transform=_normalise),
        TORCH: _torch_feeding(alone, uint8, device, _normalise),
        TORCH_FLOAT32: _torch_feeding(alone, float32, device, lambda batch: batch),
        TORCH_ALL_CORES: _torch_feeding(bench, uint8, device, _normalise),
    }
    step = _training_step(model, device)
    results = bench.compare(contenders, partial(_train, step, device, bench.options.seconds))
    return [
        Row(GPU_IDLE, label, results["idle"], [Target("under", 2)]),
        Row(GPU_RATE, label, results["samples_per_s"]),
        Row(LOADER_RATE, label, results["loader_samples_per_s"]),
    ]


def _normalise(batch: Batch) -> Batch:
    images, labels = batch
    return datasets.normalise(images), labels


@contextmanager
def _torch_feeding(
    bench: Bench,
    dataset: Callable[[], Dataset],
    device: torch.device,
    transform: Callable[[Batch], Batch],
) -> Iterator[Iterable[Batch]]:
    """Open torch's loader with a worker for each core, pinning, and copies that don't block."""
    workload = Workload(dataset, BATCH_SIZE, [Node(len(bench.cores.data))])
    with open_torch(bench, workload, pin_memory=device.type == "cuda") as loader:

        class OnDevice:
            def __iter__(self) -> Iterator[Batch]:
                for batch in loader:
                    yield transform([tensor.to(device, non_blocking=True) for tensor in batch])

        yield OnDevice()


def _training_step(model: nn.Module, device: torch.device) -> Step:
    model.to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)

    def step(batch: Batch) -> None:
        images, labels = batch
        with torch.autocast(device.type, enabled=device.type == "cuda"):
            loss = nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def _train(step: Step, device: torch.device, seconds: float, loader: Iterable) -> dict[str, float]:
    with stream(loader) as batches:
        resident = [tensor.clone() for tensor in next(batches)]
        fed_s = _seconds_per_step(step, batches, device, seconds)
        # This figure tells a node that is too small from a loader that gets in the step's way.
        loading_s = _seconds_per_step(lambda _: None, batches, device, seconds / 2)
    wait_until_children_rest()
    unfed_s = _seconds_per_step(step, repeat(resident), device, seconds)
    return {
        "idle": 100 * (1 - unfed_s / fed_s),
        "samples_per_s": len(resident[0]) / fed_s,
        "loader_samples_per_s": len(resident[0]) / loading_s,
    }


def _seconds_per_step(
    step: Step, batches: Iterator[Batch], device: torch.device, seconds: float
) -> float:
    """Wait for the device only at the window's ends, so that copies may overlap with steps."""
    synchronize = torch.get_device_module(device).synchronize
    # The warm-up is as long as the window, so that prefetched batches can't hide a slow node.
    for _ in for_at_least(seconds, WARM_UP_STEPS):
        step(next(batches))
    synchronize()
    started, steps = time.perf_counter(), 0
    for _ in for_at_least(seconds, FEWEST_BATCHES):
        step(next(batches))
        steps += 1
    synchronize()
    return (time.perf_counter() - started) / steps
