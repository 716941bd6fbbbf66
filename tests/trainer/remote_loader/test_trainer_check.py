"""The nodes are held against a fork of the trainer. A difference never reaches a batch."""

import base64
import importlib
import os
import sys
import threading
import time

import numpy as np
import pytest
import torch
from psutil import Process
from torch.nn.functional import interpolate
from torch.utils.data import DataLoader, get_worker_info

import rpcloader
from rpcloader import DatasetMismatchError, RemoteDataLoader, RpcLoaderWarning, WorkerPool
from rpcloader.net.discovery import Announcement
from rpcloader.system.forks import ForkedCall
from rpcloader.trainer.epochs.map_style import trainer_check
from tests.nodes import parse_address, wait_until
from tests.scripts import output_of, write_files
from tests.toys import Made, Numbers, draws

pytestmark = pytest.mark.filterwarnings(
    "error::rpcloader.RpcLoaderWarning", "ignore:This DataLoader will create"
)


def encoded(index):
    return base64.b64encode(bytes([index])).decode(), draws()


@pytest.fixture
def patch_library(monkeypatch):
    return lambda: monkeypatch.setattr(base64, "b64encode", base64.b16encode)


@pytest.mark.parametrize("seeding", ["auto", "sample", "worker"])
def test_a_patched_library_is_an_error_that_names_the_field_and_both_values(
    pool, patch_library, seeding
):
    patch_library()
    options = {"seeding": seeding, "num_workers": int(seeding == "worker")}
    iterator = iter(RemoteDataLoader(Made(9, encoded), workers=pool, **options))
    finding = r"at index 0, sample\[0\] is '00' in a fork of the trainer but 'AA==' on .*patched"
    for _ in range(2):
        with pytest.raises(DatasetMismatchError, match=finding):
            next(iterator)


def test_it_is_noticed_in_collate_fn_and_in_one_sample_of_the_first_batch(pool, patch_library):
    patch_library()
    with pytest.raises(DatasetMismatchError, match="batch"):
        list(RemoteDataLoader(range(9), None, collate_fn=encoded, workers=pool))
    with pytest.raises(DatasetMismatchError, match="at index 3"):
        list(
            RemoteDataLoader(
                Made(999, lambda i: encoded(i) if i == 3 else 0), 8, collate_fn=len, workers=pool
            )
        )


def test_it_is_noticed_in_a_field_that_depends_on_the_worker(pool, patch_library):
    def counted(index):
        return f"{encoded(index)[0]} {get_worker_info().id}"

    patch_library()
    with pytest.raises(DatasetMismatchError, match="'00 0' in a fork of the trainer"):
        list(RemoteDataLoader(Made(4, counted), num_workers=2, workers=pool))


def test_such_a_field_is_checked_on_every_node(pool, nodes):
    def counted(_):
        return get_worker_info().id + 10 * (os.environ.get("NODE_NAME") == "b")

    with pytest.raises(DatasetMismatchError, match=f"but 10 on {nodes[1]}"):
        list(RemoteDataLoader(Made(4, counted), num_workers=2, workers=pool))


def test_a_forks_large_answer_does_not_hold_up_a_process_that_is_being_started():
    read_end, write_end = os.pipe()
    call = ForkedCall(lambda: bytes(1 << 20))
    os.close(write_end)
    with open(read_end, "rb") as pipe:
        assert pipe.read() == b""  # As subprocess.Popen waits for its child's exec.
    assert len(call.result()) == 1 << 20


def test_under_install_a_batch_that_only_the_trainer_can_load_comes_from_torch(node, only_here):
    (only_here / "0.txt").write_text("7")
    dataset = Made(2, lambda _: int((only_here / "0.txt").read_text()))
    with pytest.raises(FileNotFoundError):
        list(RemoteDataLoader(dataset, workers=node))
    reason = "raises FileNotFoundError.*the node lacks the file.*Data files are not sent"
    with pytest.warns(RpcLoaderWarning, match=reason), rpcloader.install(node):
        assert list(DataLoader(dataset, None, num_workers=1)) == [7, 7]


def test_it_is_noticed_in_a_later_epoch_unless_the_check_is_off(pool, patch_library):
    with WorkerPool(pool, verify=False) as unchecked:
        loaders = [RemoteDataLoader(Made(4, encoded), workers=each) for each in (pool, unchecked)]
        assert [len(list(loader)) for loader in loaders] == [4, 4]
        patch_library()
        with pytest.raises(DatasetMismatchError, match="in a fork of the trainer"):
            list(loaders[0])
        assert len(list(loaders[1])) == 4


@pytest.fixture
def only_here(tmp_path):
    """A folder that the trainer and its forks see, and no node: it lies behind a descriptor."""
    (tmp_path / "real").mkdir()
    opened = os.open(tmp_path / "real", os.O_RDONLY)
    os.dup2(opened, 900)
    (tmp_path / "data").symlink_to("/proc/self/fd/900")
    yield tmp_path / "data"
    os.close(opened), os.close(900)


def test_a_file_that_the_node_lacks_is_named(node, only_here):
    def label(index):
        path = only_here / f"{index}.txt"
        return int(path.read_text()) if path.exists() else 0

    (only_here / "0.txt").write_text("1")
    cause = rf"is 1 in a fork .* but 0 on .*the node lacks the file {only_here}/0\.txt"
    with pytest.raises(DatasetMismatchError, match=cause):
        list(RemoteDataLoader(Made(2, label), workers=node))


def test_files_that_only_the_nodes_see_raise_no_alarm(node, only_here):
    def label(index):
        if only_here.exists():
            raise FileNotFoundError(index)
        return index

    assert list(RemoteDataLoader(Made(3, label), None, workers=node)) == [0, 1, 2]


PACKAGE = """
import torch
__version__ = "{0}.0"
class Tokens:
    def __len__(self): return 2
    def __getitem__(self, index): return index + {0}
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self): return iter([{0}])
"""


@pytest.mark.parametrize("kind", ["Tokens", "Stream"])
def test_another_version_of_a_package_is_named(start_node, tmp_path, monkeypatch, kind):
    write_files(tmp_path, {f"{n}/site-packages/tokens.py": PACKAGE.format(n) for n in (1, 2)})
    node = start_node(env={"PYTHONPATH": f"{tmp_path}/2/site-packages"}, fresh=True)
    monkeypatch.syspath_prepend(tmp_path / "1/site-packages")
    monkeypatch.setitem(sys.modules, "tokens", None)
    del sys.modules["tokens"]
    dataset = getattr(importlib.import_module("tokens"), kind)()
    with pytest.raises(DatasetMismatchError, match=r"the trainer has tokens 1\.0, and .* 2\.0"):
        list(RemoteDataLoader(dataset, num_workers=1, workers=node.address))
    with pytest.warns(RpcLoaderWarning, match="stays on torch's"), rpcloader.install(node.address):
        assert next(iter(DataLoader(dataset, None, num_workers=1))) == 1


def test_what_varies_by_itself_raises_no_alarm(pool):
    def sample(index):
        noise = np.random.default_rng().random(300)
        return {"index": index, "noise": noise, "pid": os.getpid(), "time": time.time_ns()}

    loader = RemoteDataLoader(Made(4, sample), None, workers=pool)
    with pytest.warns(RpcLoaderWarning, match="not repeatable"):
        assert [each["index"] for _ in range(2) for each in loader] == [0, 1, 2, 3] * 2


def test_a_change_to_the_dataset_after_iter_raises_no_alarm(pool):
    class Offset(Numbers):
        offset = 0

        def __getitem__(self, index):
            return index + self.offset

    loader = RemoteDataLoader(Offset(2), None, num_workers=1, workers=pool)
    iterator, loader.dataset.offset = iter(loader), 10
    assert [*iterator, *loader] == [0, 1, 10, 11]


def test_a_generator_in_a_global_of_the_script_raises_no_alarm(node, tmp_path):
    script = """
        import sys, numpy as np, rpcloader
        RNG = np.random.default_rng()

        class Noisy:
            def __len__(self): return 4
            def __getitem__(self, _): return RNG.random()

        loader, seen = rpcloader.RemoteDataLoader(Noisy(), None, workers=sys.argv[1]), []
        for epoch in (0, 1, 1):
            RNG = np.random.default_rng(epoch)
            seen.append(list(loader))
        print(seen[0] == seen[1], seen[1] == seen[2])
    """
    assert output_of(tmp_path, script, node) == "False True\n"


def test_another_cpus_kernels_raise_no_alarm(start_node, node):
    def augmented(index):
        image = torch.rand(1, 3, 97, 131)
        resized = interpolate((image * 255).byte(), (64, 64), mode="bilinear", antialias=True)
        noise = torch.randn(3, 64, 64)
        return (
            index,
            resized,
            (resized / 255 - 0.45) / 0.225 + noise.tanh(),
            noise.sum().exp2().log(),
        )

    scalar = start_node(env={"ATEN_CPU_CAPABILITY": "default"}, fresh=True)
    with WorkerPool([scalar.address, node], min_nodes=2) as pool:
        assert len(list(RemoteDataLoader(Made(8, augmented), 4, workers=pool))) == 2


def test_a_fork_that_hangs_on_another_threads_lock_is_given_up(node, monkeypatch, caplog):
    monkeypatch.setattr(trainer_check, "_PATIENCE_S", 0.2)
    lock = threading.Lock()
    monkeypatch.setattr(base64, "b64encode", lambda data: lock.acquire())
    loader = RemoteDataLoader(Made(2, encoded), None, workers=node)
    with lock:
        assert [text for _ in range(2) for text, _ in loader] == ["AA==", "AQ=="] * 2
    assert caplog.text.count("compared only with each other") == 1
    wait_until(lambda: not any(p.cmdline() == Process().cmdline() for p in Process().children()))


def test_the_fork_is_silent_and_leaves_the_trainer_as_it_was(node, capfd):
    loaded = []

    def sample(index):
        loaded.append(index)
        os.write(1, b"from native code")
        return draws()

    torch.manual_seed(0)
    list(RemoteDataLoader(Made(2, sample), generator=torch.Generator(), workers=node))
    assert not loaded and "native" not in capfd.readouterr().out
    assert torch.rand(()) == torch.rand((), generator=torch.Generator().manual_seed(0))


def test_a_node_that_joins_later_is_held_to_the_trainers_present_samples(nodes, tmp_path):
    def label(_):
        is_stale = os.environ.get("NODE_NAME") == "b" and not (tmp_path / "synced").exists()
        return "stale" if is_stale else (tmp_path / "label").read_text()

    with WorkerPool([nodes[0], f"@{tmp_path / 'pool'}"]) as pool:
        loader = RemoteDataLoader(Made(16, label), None, workers=pool)
        for text in ("first", "rewritten"):
            (tmp_path / "label").write_text(text)
            assert set(loader) == {text}
        Announcement(tmp_path / "pool", parse_address(nodes[1]))
        with pytest.warns(RpcLoaderWarning, match="left out.*'rewritten' on .* but 'stale'"):
            wait_until(lambda: set(loader) == {"rewritten"} and loader.stats().resting)
            list(loader)
        (tmp_path / "synced").touch()
        wait_until(lambda: set(loader) == {"rewritten"} and nodes[1] in loader.stats().nodes)


class Counted:
    """Each pass has another order, so one pass too many would show."""

    passes = 0

    def __len__(self):
        return 12

    def __iter__(self):
        self.passes += 1
        yield from np.random.default_rng(self.passes).permutation(12).tolist()


@pytest.mark.parametrize("patched_in", [0, 1])
@pytest.mark.parametrize(
    "options",
    [
        lambda: {"shuffle": True},
        lambda: {"sampler": Counted(), "batch_size": None},
        lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    ],
    ids=["shuffled", "own sampler", "own generator"],
)
def test_under_install_the_loader_gives_exactly_torchs_batches(
    node, monkeypatch, options, patched_in
):
    def later_epochs(**more):
        torch.manual_seed(0)
        loader, seen = DataLoader(Made(12, encoded), num_workers=2, **options(), **more), []
        with monkeypatch.context() as patch:
            for epoch in range(3):
                if epoch == patched_in:
                    patch.setattr(base64, "b64encode", base64.b16encode)
                    seen = []
                seen += [(text, drawn.tolist(), torch.rand(()).item()) for text, drawn in loader]
        return seen

    for more in [{}] if patched_in else [{}, {"persistent_workers": True}]:
        expected = later_epochs(**more)
        reason = "stays on torch's workers.*in a fork of the trainer"
        with pytest.warns(RpcLoaderWarning, match=reason) as caught, rpcloader.install(node):
            assert later_epochs(**more) == expected
        assert len([each for each in caught if each.category is RpcLoaderWarning]) == 1
