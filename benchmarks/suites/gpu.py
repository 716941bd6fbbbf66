"""How long a GPU waits for its batches.

Idle time is what a step takes beyond the same step on a batch that is already on the device and
normalised. So it counts copying and normalising too, wherever they fail to overlap with the step.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import repeat

import torch
from torch import nn

from benchmarks import datasets
from benchmarks.bench import Bench, Skipped
from benchmarks.consume import FEWEST_BATCHES, WARM_UP_S, Batch, for_at_least, stream
from benchmarks.contenders import Workload, open_rpcloader, open_torch
from benchmarks.results import RPCLOADER, TORCH, Row, Table

TORCH_FLOAT32 = f"{TORCH}, normalised on the CPU"
COLUMNS = (RPCLOADER, TORCH, TORCH_FLOAT32)
GPU_IDLE = Table("Share of the GPU's time spent waiting for data, %", COLUMNS, ratios=False)
GPU_RATE = Table("Training on the GPU, samples/s", COLUMNS)
WARM_UP_STEPS = 8  # More than a loader prefetches for one worker.

Step = Callable[[Batch], None]


def gpu(bench: Bench) -> list[Row]:
    """ResNet-50's idle time with device="cuda" and device_transform. Needs a GPU."""
    if not torch.cuda.is_available():
        raise Skipped("there is no CUDA GPU")
    from torchvision.models import resnet50  # Slow to import, and needed nowhere else.

    label = f"gpu: ResNet-50 on {torch.cuda.get_device_name()}; batches of 64"
    model = resnet50(num_classes=datasets.CLASSES)
    return compare_feeding(bench, label, model, torch.device("cuda"), batch_size=64)


def compare_feeding(
    bench: Bench, label: str, model: nn.Module, device: torch.device, batch_size: int
) -> list[Row]:
    uint8 = Workload(datasets.uint8_photographs, batch_size)
    float32 = Workload(datasets.photographs, batch_size)
    pinned = device.type == "cuda"
    contenders = {
        RPCLOADER: open_rpcloader(
            bench, uint8, pin_memory=pinned, device=device, device_transform=_normalise
        ),
        TORCH: _torch_feeding(bench, uint8, device, _normalise),
        TORCH_FLOAT32: _torch_feeding(bench, float32, device, lambda batch: batch),
    }
    step = _training_step(model, device)
    results = bench.compare(contenders, partial(_train, step, device, bench.options.seconds))
    return [Row(GPU_IDLE, label, results["idle"]), Row(GPU_RATE, label, results["samples_per_s"])]


def _normalise(batch: Batch) -> Batch:
    images, labels = batch
    return datasets.normalise(images), labels


@contextmanager
def _torch_feeding(
    bench: Bench, workload: Workload, device: torch.device, transform: Callable[[Batch], Batch]
) -> Iterator[Iterable[Batch]]:
    """The usual recipe: pinned batches, copied without blocking on the step's own stream."""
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
    unfed_s = _seconds_per_step(step, repeat(resident), device, seconds)
    return {"idle": 100 * (1 - unfed_s / fed_s), "samples_per_s": len(resident[0]) / fed_s}


def _seconds_per_step(
    step: Step, batches: Iterator[Batch], device: torch.device, seconds: float
) -> float:
    """Waits for the device only at the window's ends, so that copies may overlap with steps."""
    synchronize = torch.get_device_module(device).synchronize
    for _ in for_at_least(WARM_UP_S, WARM_UP_STEPS):
        step(next(batches))
    synchronize()
    started, steps = time.perf_counter(), 0
    for _ in for_at_least(seconds, FEWEST_BATCHES):
        step(next(batches))
        steps += 1
    synchronize()
    return (time.perf_counter() - started) / steps
