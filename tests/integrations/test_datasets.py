"""Dataset libraries and timm. They are imported late, to spare a run that selects other tests."""

import io
import json
import tarfile
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

from rpcloader import RemoteDataLoader, RemoteDataset
from tests.integrations import samples
from tests.integrations.page import run_snippet
from tests.integrations.samples import BATCH, SIZE, Pictures, Witness
from tests.integrations.trace import Trace, assert_whole_epochs

pytestmark = [
    pytest.mark.libraries,
    pytest.mark.timeout(300),
    pytest.mark.filterwarnings("error::rpcloader.RpcLoaderWarning"),
]


SHARDS = [range(start, start + SIZE // 4) for start in range(0, SIZE, SIZE // 4)]


@pytest.fixture
def trace(tmp_path):
    return Trace(Witness(tmp_path))


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("hf")))
        patch.setenv("HF_HUB_OFFLINE", "1")
        import datasets

        patch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        patch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        yield datasets


def test_hugging_face_map_style(datasets, node, trace, tmp_path):
    folder = str(tmp_path / "saved")
    datasets.Dataset.from_dict({"index": range(SIZE)}).save_to_disk(folder)
    transform = partial(samples.note_columns, trace.witness)
    scope = run_snippet("Hugging Face datasets", nodes=node, folder=folder, transform=transform)
    with scope["dataset"] as dataset, scope["loader"] as loader:
        assert_whole_epochs(trace.run(loader))
        assert dataset.column_names == ["index"]


def test_hugging_face_streaming_follows_set_epoch(datasets, node, trace, tmp_path):
    files = [str(tmp_path / f"{shard.start}.jsonl") for shard in SHARDS]
    for path, shard in zip(files, SHARDS, strict=True):
        with open(path, "w") as file:
            file.writelines(json.dumps({"index": index}) + "\n" for index in shard)
    transform = partial(samples.note_row, trace.witness)
    names = {"files": files, "transform": transform, "epochs": 2, "train_step": trace.step}
    scope = run_snippet("Streaming", nodes=node, **names)
    scope["loader"].close()
    assert_whole_epochs(trace, epochs=2)
    first, second, stream = trace.indices[:SIZE], trace.indices[SIZE:], scope["stream"]
    assert first != second

    def order(loader):
        return Trace(trace.witness, loads=False).run(loader).indices

    assert order(DataLoader(stream, BATCH, num_workers=2)) == second
    with RemoteDataset(node, lambda: stream) as handle:
        handle.set_epoch(0)
        assert order(RemoteDataLoader(handle, BATCH, num_workers=2)) == first


def test_webdataset_splits_its_shards_among_the_streams(nodes, trace, tmp_path):
    shards = [str(tmp_path / f"{shard.start}.tar") for shard in SHARDS]
    for path, shard in zip(shards, SHARDS, strict=True):
        with tarfile.open(path, "w") as archive:
            for index in shard:
                member = tarfile.TarInfo(f"{index}.cls")
                member.size = len(str(index))
                archive.addfile(member, io.BytesIO(str(index).encode()))
    transform = partial(samples.note_record, trace.witness)
    scope = run_snippet("WebDataset", nodes=nodes, shards=shards, transform=transform)
    with scope["loader"] as loader:
        assert_whole_epochs(trace.run(loader))
    reference = DataLoader(scope["pipeline"], batch_size=None, num_workers=2)
    assert trace.indices == Trace(trace.witness, loads=False).run(reference).indices


def labelled(loader, size):
    for images, labels in loader:
        assert images.shape == (BATCH, 3, size, size)
        assert images.dtype == torch.float32
        yield {"index": labels}


def test_timm(node, trace):
    from timm.data import FastCollateMixup, create_loader

    cpu, small = torch.device("cpu"), (3, 8, 8)
    make_dataset = partial(Pictures, trace.witness, imports=["timm.data"])
    scope = run_snippet(
        "timm", nodes=node, make_dataset=make_dataset, input_size=(3, 16, 16), device=cpu
    )
    with scope["dataset"] as dataset:
        assert_whole_epochs(trace.run(labelled(scope["loader"], 16)))

        dataset.witness = (trace := Trace(Witness(trace.witness.path.parent))).witness
        options = {"use_prefetcher": False, "use_multi_epochs_loader": True, "num_workers": 0}
        loader = create_loader(dataset, small, BATCH, persistent_workers=False, **options)
        assert_whole_epochs(trace.run(labelled(loader, 8)))
        assert trace.indices == list(range(SIZE))

        mixup = FastCollateMixup(label_smoothing=0, num_classes=SIZE)
        loader = create_loader(
            dataset, small, BATCH, is_training=True, collate_fn=mixup, device=cpu
        )
        assert min(labels.max() for _, labels in loader) < 1
        loader.mixup_enabled = False
        assert min(labels.max() for _, labels in loader) == 1

    local = create_loader(Pictures(trace.witness), small, BATCH, device=cpu)
    assert type(local.loader) is DataLoader


def test_the_calls_of_rpcdataloader_work_after_a_change_of_import(nodes, trace):
    def image_folder(root, transform):
        pictures = Pictures(root)
        pictures.transform = transform
        return pictures

    names = {"ImageFolder": image_folder, "root": trace.witness, "transform": samples.to_floats}
    scope = run_snippet("Moving from RPCDataloader", nodes=nodes, **names)
    with scope["dataset"]:
        assert_whole_epochs(trace.run(labelled(scope["loader"], 24)))
