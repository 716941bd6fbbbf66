"""`cached` as a user meets it: through loaders, scripts and real launchers."""

import contextlib
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import default_loader

from rpcloader import RemoteDataLoader, RemoteDataset, RpcLoaderError, WorkerPool
from rpcloader.cache.function import cached
from tests.cache import toys
from tests.cache.toys import Loading, Scaled, bulky, load
from tests.nodes import ROOT, wait_until
from tests.scripts import output_of, write_files


def epoch(loader):
    return [sample for batch in loader for sample in batch]


def loader_of(dataset, workers, **options):
    return RemoteDataLoader(dataset, 2, collate_fn=list, workers=workers, **options)


def test_a_probe_sees_past_the_cache(node):
    with loader_of(Loading(load), node) as loader, pytest.warns(match="not repeatable"):
        epoch(loader)


@pytest.mark.filterwarnings("ignore:this run is not repeatable")
def test_workers_epochs_and_trainers_share_results_and_status_shows_it(launchers, node):
    dataset = Loading(load)
    with loader_of(dataset, node) as loader:
        epoch(loader)
        first = epoch(loader)
    before = launchers[0].status().cache
    with loader_of(dataset, node, shuffle=True) as loader:
        assert sorted(epoch(loader)) == first
    after = launchers[0].status().cache
    assert after.hits >= before.hits + 8 and after.misses == before.misses
    assert after.entries >= 8 and 0 < after.memory_bytes <= after.max_memory_bytes

    def status(*flags):
        command = [sys.executable, "-m", "rpcloader", "status", node, *flags]
        return subprocess.check_output(command, text=True)

    assert json.loads(status("--json"))["nodes"][0]["cache"]["hits"] == after.hits
    row = status().partition("CACHE OF")[2].splitlines()[1].split()
    assert row[:3] == [node, f"{after.hits:,}", f"{after.misses:,}"]


@pytest.mark.parametrize("function", toys.WRAPPED.values(), ids=toys.WRAPPED)
@pytest.mark.filterwarnings("ignore:this run is not repeatable")
def test_the_globals_of_a_cached_function_follow_the_trainer(node, function, monkeypatch):
    with loader_of(Loading(function), node) as loader:
        for offset in (0, 100, 0):
            monkeypatch.setattr(toys, "OFFSET", offset)
            assert [value for value, _ in epoch(loader)] == [*range(offset, offset + 8)]


@pytest.mark.filterwarnings("error::rpcloader.RpcLoaderWarning")
@pytest.mark.parametrize("is_ignored", [False, True])
def test_a_second_epoch_without_hits_is_reported(node, is_ignored):
    dataset = toys.Epochs(ignore=["epoch"] if is_ignored else [])
    with loader_of(dataset, node) as loader:
        epoch(loader)
        dataset.epoch = 1
        loader.stats(reset=True)
        with contextlib.nullcontext() if is_ignored else pytest.warns(match="0 cache hits in 40"):
            assert epoch(loader) == [*range(40)]
        assert loader.stats()["cache_hits"] == 40 * is_ignored


def test_a_change_deep_inside_a_remote_dataset_is_seen(node):
    with RemoteDataset(node, Scaled) as dataset:
        assert dataset[0] == 1
        dataset.apply(lambda inner: inner.rescale(2))
        assert dataset[0] == 2


def write_images(root):
    noise = np.random.default_rng(0).integers(0, 255, (6, 12, 12, 3), np.uint8)
    for number, pixels in enumerate(noise):
        (root / str(number % 2)).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(root / f"{number % 2}/{number}.jpg")


def run_from_the_docs(number, **names):
    code = re.findall(r"```py\n(.*?)```", (ROOT / "docs/cache.md").read_text(), re.DOTALL)[number]
    code = code.replace('"node[01-08]"', "node").replace('"/data/train"', "root")
    code = code.replace("rpcloader.cached", "cached")
    names |= {"cached": cached, "RemoteDataLoader": RemoteDataLoader}
    exec(code, names)
    return names


def test_an_image_folder_gives_the_batches_that_it_gives_uncached(heavy_launcher, tmp_path):
    node = heavy_launcher.address
    write_images(tmp_path)
    transform = transforms.Compose([transforms.RandomResizedCrop(8), transforms.ToTensor()])

    def images(loader):
        torch.manual_seed(0)
        with loader:
            first = [batch for _ in range(3) for batch, _ in loader]
            Image.new("RGB", (12, 12), len(first)).save(tmp_path / "0/0.jpg")
            return torch.cat([*first, *(batch for batch, _ in loader)])

    hits = heavy_launcher.status().cache.hits
    names = {"node": node, "root": tmp_path, "transform": transform, "ImageFolder": ImageFolder}
    found = images(run_from_the_docs(0, **names)["loader"])
    assert heavy_launcher.status().cache.hits >= hits + 17
    write_images(tmp_path)
    plain = ImageFolder(tmp_path, transform, loader=default_loader)
    assert torch.equal(found, images(RemoteDataLoader(plain, 64, shuffle=True, workers=node)))


def test_a_function_that_draws_fails_the_loader_with_the_reason(node):
    with (
        loader_of(Loading(cached(lambda *_: torch.rand(1))), node) as loader,
        pytest.raises(RpcLoaderError, match="random numbers from the global generator of torch"),
    ):
        epoch(loader)


SCRIPT = """
    import dataclasses, os, sys
    import helpers
    from rpcloader import RemoteDataLoader, WorkerPool
    from rpcloader.cache.function import cached

    @dataclasses.dataclass
    class Sample:
        value: int
        made_by: int

    KINDS, SCALE = {"a", "b", "c"}, 1

    @cached
    def load(index):
        return Sample(helpers.shift(index) * SCALE * len(KINDS), os.getpid())

    class Data:
        def __len__(self): return 4
        def __getitem__(self, index): return load(index)

    pool = WorkerPool(sys.argv[1], verify=False)
    with pool, RemoteDataLoader(Data(), 4, collate_fn=list, workers=pool) as loader:
        for SCALE, helpers.SHIFT in ((1, 0), (2, 0), (2, 1)):
            list(loader)
            (batch,) = loader
            assert {type(sample) for sample in batch} == {Sample}
            print(*(sample.value for sample in batch), "by", *(s.made_by for s in batch))
"""


def test_a_script_finds_its_results_on_disk_under_another_launcher(start_node, tmp_path):
    write_files(tmp_path, {"helpers.py": "SHIFT = 0\ndef shift(x): return x + SHIFT"})
    first = start_node("--cache-dir", tmp_path / "cache", workers=1, fresh=True)
    output = output_of(tmp_path, SCRIPT, first.address, fresh=True)
    values = [line.partition(" by")[0] for line in output.splitlines()]
    assert values == ["0 3 6 9", "0 6 12 18", "6 12 18 24"]
    first.kill()
    second = start_node("--cache-dir", tmp_path / "cache", "--cache-bytes=0", workers=1)
    wait_until(lambda: second.status().cache.disk_bytes)
    assert output_of(tmp_path, SCRIPT, second.address) == output
    assert second.status().cache.misses == second.status().cache.entries == 0


@pytest.mark.libraries  # For its time. The keepers' own tests run by default.
def test_a_small_cache_is_bounded_survives_a_worker_and_yields_to_the_next_job(
    start_node, tmp_path
):
    launcher = start_node("--cache-bytes=1M", workers=1)

    def hits_in_an_epoch(loader):
        before = launcher.status().cache.hits
        assert [sample.unique().item() for sample in epoch(loader)] == [*range(30)]
        status = launcher.status().cache
        assert status.memory_bytes <= status.max_memory_bytes == 1 << 20
        return status.hits - before

    for job in ("first", "second"):
        dataset = Loading(bulky, 30)
        dataset.run = str(tmp_path / job)
        with WorkerPool(launcher.address, verify=False) as pool, loader_of(dataset, pool) as loader:
            Path(f"{dataset.run}.die").touch()
            wait_until(lambda: hits_in_an_epoch(loader) == 10)
            assert hits_in_an_epoch(loader) == 10
    assert launcher.status().crashes == 2


@pytest.mark.libraries
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_monai(launchers, node, tmp_path):
    import nibabel
    from monai.data import Dataset, MetaTensor

    items = [{"image": str(tmp_path / f"{number}.nii.gz")} for number in range(6)]
    for item in items:
        volume = nibabel.Nifti1Image(np.random.rand(24, 24, 24).astype("f4"), np.eye(4))
        nibabel.save(volume, item["image"])
    names = run_from_the_docs(1, items=items)
    prepare, dataset = names["prepare"], names["dataset"]
    # As with torch's loader, MONAI's transforms repeat their draws in epochs of one order.
    torch.manual_seed(0)
    with loader_of(dataset, node, shuffle=True) as loader:
        first, misses = epoch(loader), launchers[0].status().cache.misses
        second = epoch(loader)
    crops = {sample["image"].numpy().tobytes() for sample in (*first, *second)}
    assert len(crops) > len(items)
    with loader_of(Dataset(items, cached(prepare)), node) as loader:
        found = [sample["image"] for sample in epoch(loader)]
    assert launchers[0].status().cache.misses == misses
    for image, item in zip(found, items, strict=True):
        expected = prepare(item)["image"]
        assert type(image) is MetaTensor and torch.equal(image, expected)
        assert torch.equal(image.affine, expected.affine)


@pytest.mark.libraries
def test_monais_random_transforms_are_refused_wherever_they_are_made(cache):
    from monai import transforms as T

    for function in (
        T.Compose([T.ScaleIntensity(), T.RandFlip(0)]),
        T.RandFlip(0),
        lambda image: T.RandFlip(0)(image),
        lambda image: T.Compose([T.RandGaussianNoise(1)])(image),
    ):
        with pytest.raises(RpcLoaderError, match="draws random numbers"):
            cached(function)(torch.ones(1, 2, 2))
    pure = cached(lambda image: T.Compose([T.Flip(0), T.SpatialPad((4, 4))])(image))
    assert torch.equal(pure(torch.eye(2)[None]), pure(torch.eye(2)[None])) and cache.hits == 1
