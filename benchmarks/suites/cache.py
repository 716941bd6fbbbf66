"""What `cached` gains once a node's cache is warm."""

import importlib.util
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset

import rpcloader
from benchmarks import datasets
from benchmarks.bench import Bench, Skipped
from benchmarks.consume import measure_throughput
from benchmarks.contenders import Workload, open_rpcloader, open_torch
from benchmarks.results import RPCLOADER, TORCH, Row, Table, Target
from rpcloader.cache.function import cached

CACHED = f"{RPCLOADER}, cached"
MONAI = f"{TORCH}, MONAI's CacheDataset"
MONAI_ON_A_NODE = f"{RPCLOADER}, MONAI's CacheDataset"
CACHE = Table("Later epochs with the cache, samples/s", (CACHED, RPCLOADER))

VOLUMES = 8
VOLUME_SHAPE = (128, 128, 80)
PATCH_SHAPE = (64, 64, 64)


class Cycled(Dataset):
    """Repeats a few samples as `datasets.Repeated` does, for samples that are MONAI's dicts."""

    def __init__(self, samples: Dataset) -> None:
        self.samples = samples

    def __len__(self) -> int:
        return datasets.LONG_EPOCH

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        sample = self.samples[index % VOLUMES]
        return sample["image"].as_tensor(), sample["label"]


def write_volumes(folder: Path) -> list[str]:
    import nibabel

    folder.mkdir()
    paths = [str(folder / f"{number}.nii.gz") for number in range(VOLUMES)]
    for number, path in enumerate(paths):
        voxels = np.random.default_rng(number).normal(0, 200, VOLUME_SHAPE).astype(np.int16)
        nibabel.save(nibabel.Nifti1Image(voxels, np.diag([1.0, 1.0, 2.0, 1.0])), path)
    return paths


def volume_transforms() -> tuple[list, list]:
    """Return the transforms that can be cached, and the random ones."""
    from monai import transforms as T

    pure = [
        T.LoadImaged("image"),
        T.EnsureChannelFirstd("image"),
        T.Spacingd("image", pixdim=1.5),
        T.ScaleIntensityRanged("image", -500, 500, 0, 1, clip=True),
    ]
    random = [
        T.RandSpatialCropd("image", PATCH_SHAPE),
        T.RandFlipd("image", 0.5, spatial_axis=0),
        T.RandGaussianNoised("image", 1),
        T.RandShiftIntensityd("image", 0.1, prob=1),
    ]
    return pure, random


def volumes(paths: list[str], cache: str | None = None) -> Cycled:
    from monai.data import CacheDataset, Dataset
    from monai.transforms import Compose

    items = [{"image": path, "label": number} for number, path in enumerate(paths)]
    pure, random = volume_transforms()
    if cache == "rpcloader":
        pure = [cached(Compose(pure))]
    kind = partial(CacheDataset, progress=False) if cache == "monai" else Dataset
    return Cycled(kind(items, Compose([*pure, *random])))


@contextmanager
def _warm(bench: Bench, workload: Workload, samples: int) -> Iterator[Iterable]:
    """Open the loader and read each distinct sample once, as a first epoch would."""
    with open_rpcloader(bench, workload) as loader:
        for _ in rpcloader.RemoteDataLoader(loader.dataset, 8, sampler=range(samples)):
            pass
        yield loader


def _rates(bench: Bench, contenders: dict) -> dict[str, list[float]]:
    measure = partial(measure_throughput, seconds=bench.options.seconds)
    return bench.compare(contenders, measure)["samples_per_s"]


def cachevolume(bench: Bench) -> list[Row]:
    """NIfTI volumes through MONAI, with loading and resampling cached, against its CacheDataset."""
    if not all(map(importlib.util.find_spec, ("monai", "nibabel"))):
        raise Skipped("it needs MONAI and nibabel")
    warnings.filterwarnings("ignore", module="monai")
    paths = write_volumes(bench.folder / "volumes")

    def workload(cache: str | None) -> Workload:
        return Workload(partial(volumes, paths, cache), batch_size=2)

    contenders = {
        CACHED: _warm(bench, workload("rpcloader"), VOLUMES),
        RPCLOADER: open_rpcloader(bench, workload(None)),
        MONAI: open_torch(bench, workload("monai")),
        MONAI_ON_A_NODE: open_rpcloader(bench, workload("monai")),
    }
    targets = [Target("at least", 6, RPCLOADER), Target("at least", 1, MONAI, within_noise=True)]
    label = "cachevolume: load, resample, then a random 64x64x64 patch; batches of 2"
    return [Row(CACHE, label, _rates(bench, contenders), targets)]
