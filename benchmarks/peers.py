"""The training recipe, rewritten for each of the loaders that ask for a rewrite.

Each delivers the normalised float32 batches that the recipe as written gives, though not the same
bits. Each uses the fastest decoder and resize that it can call, and one core for that work. SPDL
and Grain work in a thread of the trainer's process, so they send nothing between processes.
"""

import logging
import os
import random
import socket
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

from benchmarks.consume import Batch
from benchmarks.cpu import Cores, hold_process_to
from benchmarks.datasets import MEAN, STD, normalise
from benchmarks.recipes import SIDE


@dataclass(frozen=True)
class Restartable:
    """Makes a loader of a function that starts an epoch."""

    start: Callable[[], Iterator[Batch]]

    def __iter__(self) -> Iterator[Batch]:
        return self.start()


def on_uint8_tensors(root: Path) -> Dataset:
    """Return the ImageFolder as torchvision advises for speed, without Pillow."""
    from torchvision.datasets import ImageFolder
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    steps = [v2.RandomResizedCrop(SIDE, antialias=True), v2.RandomHorizontalFlip()]
    steps += [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, inplace=True)]
    return ImageFolder(root, v2.Compose(steps), loader=decode_image)


def spdl_with_torchvision(root: Path, batch_size: int, cores: Cores) -> Iterator[Batch]:
    dataset = on_uint8_tensors(root)

    def load(indices: Sequence[int]) -> Batch:
        return default_collate([dataset[index] for index in indices])

    return _spdl_pipeline(load, len(dataset), batch_size, cores)


def spdl_with_ffmpeg(root: Path, batch_size: int, cores: Cores) -> Iterator[Batch]:
    """Decode with SPDL's own functions, whose FFmpeg filters also crop, resize and flip."""
    import spdl.io
    from torchvision.transforms import RandomResizedCrop

    samples, crop = on_uint8_tensors(root).samples, RandomResizedCrop(SIDE)

    def decode(path: str) -> object:
        packets = spdl.io.demux_image(path)
        shaped_like_image = torch.empty(0, packets.height, packets.width)
        top, left, height, width = crop.get_params(shaped_like_image, crop.scale, crop.ratio)
        filters = [f"crop={width}:{height}:{left}:{top}", f"scale={SIDE}:{SIDE}:flags=bilinear"]
        filters += ["hflip"] * random.getrandbits(1) + ["format=pix_fmts=rgb24"]
        return spdl.io.decode_packets(packets, filter_desc=",".join(filters))

    def load(indices: Sequence[int]) -> Batch:
        paths, labels = zip(*(samples[index] for index in indices), strict=True)
        pixels = spdl.io.to_torch(spdl.io.convert_frames([decode(path) for path in paths]))
        return normalise(pixels.permute(0, 3, 1, 2).contiguous()), torch.tensor(labels)

    return _spdl_pipeline(load, len(samples), batch_size, cores)


def _spdl_pipeline(load: Callable, length: int, batch_size: int, cores: Cores) -> Iterator[Batch]:
    from spdl.pipeline import PipelineBuilder

    def batches_of_indices() -> Iterator[list[int]]:
        while True:
            yield from torch.randperm(length).view(-1, batch_size).tolist()

    builder = PipelineBuilder().add_source(batches_of_indices()).pipe(_on_data_side(load, cores))
    pipeline = builder.add_sink(2).build(num_threads=1)
    with pipeline.auto_stop():
        yield from pipeline


def grain_with_torchvision(root: Path, batch_size: int, cores: Cores) -> Iterator[Batch]:
    """Use one reading thread. Grain's worker processes would add a copy, and no core."""
    import grain

    dataset = on_uint8_tensors(root)
    indices = grain.MapDataset.range(len(dataset)).shuffle(seed=0).repeat()
    samples = indices.map(_on_data_side(dataset.__getitem__, cores))
    batches = samples.batch(batch_size, batch_fn=default_collate)
    reader = iter(batches.to_iter_dataset(grain.ReadOptions(1, prefetch_buffer_size=2)))
    try:
        yield from reader
    finally:
        reader.close()


def _on_data_side(function: Callable, cores: Cores) -> Callable:
    """Wrap a function so that it moves the library's thread that calls it to the data side."""

    def moved(argument: object) -> object:
        os.sched_setaffinity(0, cores.data)
        return function(argument)

    return moved


def ray_data(root: Path, batch_size: int, cores: Cores, scratch: Path) -> Restartable:
    """Start a Ray on the data side, which lasts as long as this process."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise RuntimeError("Ray calls home, so it may run only in a namespace with no route out")
    # Ray would leave a token in the user's home folder.
    scratch.mkdir()
    os.environ.update(HOME=str(scratch), RAY_USAGE_STATS_ENABLED="0")
    import ray

    hold_process_to(cores.data)  # Ray's own processes inherit this.
    ray.init(
        "local",
        num_cpus=len(cores.data),
        object_store_memory=1 << 30,
        include_dashboard=False,
        log_to_driver=False,
        logging_level="ERROR",
        _node_ip_address="127.0.0.1",
        _temp_dir=str(scratch),
    )
    hold_process_to(cores.trainer)
    ray.data.DataContext.get_current().enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    dataset = on_uint8_tensors(root)

    def load(rows: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        images, labels = default_collate([dataset[index % len(dataset)] for index in rows["id"]])
        return {"image": images.numpy(), "label": labels.numpy()}

    # One task loads a block of two batches. `read_images` would instead decode with Pillow, and
    # put each whole image through Arrow.
    blocks = 400
    indices = ray.data.range(blocks * 2 * batch_size, override_num_blocks=blocks)
    batches = indices.map_batches(load, batch_size=None)
    return Restartable(lambda: iter(batches.iter_torch_batches(batch_size=batch_size)))
