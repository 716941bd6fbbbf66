"""Unedited image datasets on a real node: torch's batches, from a quarter of the bytes."""

import gc

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    default_collate,
)
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from rpcloader import RemoteDataLoader, WorkerPool
from rpcloader.fast import machine_code
from rpcloader.trainer.remote_loader import accelerator
from tests.fast.pictures import MEAN, STD, described, write_folder
from tests.nodes import Launcher, wait_until
from tests.simulated_gpu import SimulatedGpu

EVALUATION = T.Compose([T.Resize(96), T.CenterCrop(80), T.ToTensor(), T.Normalize(MEAN, STD)])
TRAINING = T.Compose(
    [T.RandomResizedCrop(80), T.RandomHorizontalFlip(), *EVALUATION.transforms[2:]]
)


V2_PRESET = v2.Compose(
    [
        v2.Resize((80, 80)),
        v2.PILToTensor(),
        v2.ToDtype(torch.float32, True),
        v2.Normalize(MEAN, STD),
    ]
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("photos"), count=16)


class Photos(Dataset):
    def __init__(self, root, then=None):
        self.paths, self.then, self.transform = sorted(root.glob("*/*")), then, EVALUATION

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = self.transform(Image.open(self.paths[index]).convert("RGB"))
        return self.then(image, index) if self.then else image


def changes_one_value_unseen(image, index):
    image.numpy()[2, 79, 79] += index == 13
    return {"image": image, "index": index}


class Brighter(ImageFolder):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image + 1, label


def doubled(samples):
    return default_collate(samples)[0] * 2


def share_sent(workers, dataset, seeding="auto", **options):
    """Holds the batches to torch's, and gives the share of their bytes that crossed the wire."""
    with RemoteDataLoader(dataset, 2, workers=workers, seeding=seeding, **options) as loader:
        ours, stats = list(loader), loader.stats()
    assert described(ours) == described(list(DataLoader(dataset, 2, **options)))
    return stats["wire_bytes"] / stats["decoded_bytes"]


@pytest.mark.parametrize(
    "make",
    [
        lambda root: ImageFolder(root, EVALUATION),
        lambda root: Subset(ConcatDataset([ImageFolder(root, EVALUATION)] * 2), range(3, 22)),
        lambda root: ImageFolder(root, V2_PRESET),
        Photos,
        lambda root: Photos(root, changes_one_value_unseen),
    ],
)
def test_batches_are_torchs_and_come_coded(heavy_node, root, make):
    # Each worker's first batch has the image that proves the table, and is sent as floats.
    assert share_sent(heavy_node, make(root)) < 0.6


def stacked(samples):
    return {"pixels": torch.stack([sample["image"] for sample in samples])}


def test_floats_that_a_stream_or_a_collate_fn_has_stacked_come_coded(heavy_node, root):
    dataset = Photos(root, changes_one_value_unseen)
    assert share_sent(heavy_node, dataset, collate_fn=stacked) < 0.7
    assert share_sent(heavy_node, dataset, num_workers=1, seeding="worker") < 0.7


def remove_map_buffer(_):
    del Image.core.map_buffer


def test_a_path_that_is_off_is_named_once_for_all_workers_and_epochs(heavy_node, root, caplog):
    dataset = ImageFolder(root, T.Compose([T.Resize((80, 80)), np.array]), loader=blank)
    options = {"num_workers": 2, "worker_init_fn": remove_map_buffer}
    with RemoteDataLoader(dataset, 2, workers=heavy_node, **options) as loader:
        assert [len(list(loader)) for _ in range(3)] == [8] * 3
    assert caplog.text.count("Pillow's resize is switched off") == 1


def blank(_):
    return Image.new("RGB", (100, 100))


def images_held_after_dropping_300():
    image, transform = Image.new("RGB", (591, 591)), T.Compose([T.ToTensor()])  # 1 MiB.
    for _ in range(300):
        transform(image)
    return sum(type(each).__name__ == "CodedImage" for each in gc.get_objects())


class DroppingStream(IterableDataset):
    def __iter__(self):
        yield images_held_after_dropping_300()


class Dropping(Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, _):
        return images_held_after_dropping_300()


@pytest.mark.parametrize("kind", [Dropping, DroppingStream])
def test_a_dataset_that_drops_images_does_not_pile_them_up(heavy_node, kind):
    with WorkerPool(heavy_node, verify=False) as pool:
        [held] = RemoteDataLoader(kind(), 1, num_workers=1, workers=pool)
    assert 0 < held <= 128


def test_code_that_looks_at_the_floats_gets_them(heavy_node, root):
    assert share_sent(heavy_node, Brighter(root, EVALUATION)) == 1
    assert share_sent(heavy_node, ImageFolder(root, EVALUATION), collate_fn=doubled) == 1


def keep_tv_tensors(_):
    tv_tensors.set_return_type("TVTensor")


def test_a_batch_of_tv_tensors_keeps_its_class(heavy_node, root):
    steps = [v2.Resize((80, 80)), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    dataset, options = ImageFolder(root, v2.Compose(steps)), {"worker_init_fn": keep_tv_tensors}
    with RemoteDataLoader(dataset, 2, workers=heavy_node, **options) as loader:
        assert {type(images) for images, _ in loader} == {tv_tensors.Image}


def test_images_of_unequal_size_raise_torchs_error(heavy_node, root):
    dataset = ImageFolder(root, T.Compose([T.ToTensor()]))
    with RemoteDataLoader(dataset, 4, workers=heavy_node) as loader:
        batches = iter(loader)
        for _ in range(len(loader)):
            with pytest.raises(RuntimeError, match="stack expects each tensor to be equal size"):
                next(batches)


def test_without_compression_floats_are_sent(heavy_node, root):
    with WorkerPool(heavy_node, compress=False) as pool:
        assert share_sent(pool, ImageFolder(root, EVALUATION)) == 1


@pytest.mark.parametrize("seeding", ["batch", "sample", "worker"])
def test_the_draws_are_those_without_fast_paths(heavy_node, tmp_path, seeding):
    root = write_folder(tmp_path, size=(200, 150 + len(seeding) + (seeding == "worker")))

    def four_epochs(fast_paths):
        torch.manual_seed(0)
        with WorkerPool(heavy_node, fast_paths=fast_paths) as pool:
            options = {"shuffle": True, "num_workers": 2, "seeding": seeding, "workers": pool}
            loader = RemoteDataLoader(ImageFolder(root, TRAINING), 2, **options)
            return described([list(loader) for _ in range(4)]), loader.stats().get("decode_hits")

    (slow, no_hits), (fast, hits) = four_epochs(False), four_epochs(True)
    assert fast == slow and no_hits is None and hits >= 8


def test_the_profile_names_the_paths_that_ran(heavy_node, root):
    with RemoteDataLoader(ImageFolder(root, EVALUATION), 2, workers=heavy_node) as loader:
        report = str(loader.profile(batches=2))
    assert "resize (fast path)" in report and "ToTensor and Normalize (fast path)" in report


class _GpuThatCopiesAtOnce(SimulatedGpu):
    """The simulation can't put off arithmetic, so the copies before it must not wait either."""

    def __init__(self):
        super().__init__()
        self.uploaded = []

    def upload(self, tensor, non_blocking):
        self.uploaded.append(tensor.dtype)
        return tensor.clone()


def test_a_gpu_is_sent_the_bytes_and_expands_them(heavy_node, root, monkeypatch):
    monkeypatch.setattr(accelerator, "accelerator", gpu := _GpuThatCopiesAtOnce())
    dataset = ImageFolder(root, EVALUATION)
    with RemoteDataLoader(dataset, 2, device="cuda", workers=heavy_node) as loader:
        assert described(list(loader)) == described(list(DataLoader(dataset, 2)))
    assert gpu.uploaded.count(torch.uint8) >= 6


def test_a_machine_compiles_in_the_background_and_gives_the_same_batches(root, tmp_path):
    # A file that a crash has cut short counts as none.
    whole = machine_code.object_file()
    (kernels := tmp_path / "rpcloader" / whole.name).parent.mkdir()
    kernels.write_bytes(whole.read_bytes()[:1000])
    env = {"XDG_CACHE_HOME": str(tmp_path)}
    dataset = ImageFolder(root, EVALUATION)
    expected = described(list(DataLoader(dataset, 2)))
    with (
        Launcher(env=env, fresh=True) as node,
        RemoteDataLoader(dataset, 2, workers=node.address) as loader,
    ):
        assert described(list(loader)) == expected
        wait_until(lambda: kernels.stat().st_size > 1000, 90)
        loader.stats(reset=True)
        assert described(list(loader)) == expected
        assert loader.stats()["wire_bytes"] < 0.6 * loader.stats()["decoded_bytes"]
