"""Environment variables, libraries' settings and files, as a forked worker would have them."""

import importlib
import io
import multiprocessing
import os
import pickle
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile
from torch.utils.data import DataLoader
from torch.utils.data._utils.collate import default_collate_fn_map

from rpcloader import (
    DatasetMismatchError,
    RemoteDataLoader,
    RemoteDataset,
    RpcLoaderError,
    RpcLoaderWarning,
    WorkerPool,
)
from rpcloader.payload import mapped_files
from tests.nodes import wait_until
from tests.scripts import output_of, write_files
from tests.toys import Made, Numbers, log_line, read_log

pytestmark = pytest.mark.filterwarnings("error::rpcloader.RpcLoaderWarning")


def seen_by(workers, look):
    [seen] = RemoteDataLoader(
        Made(1, lambda _: look()), None, collate_fn=lambda x: x, workers=workers
    )
    return seen


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes one module, and imports it."""

    def write(source, **files):
        write_files(tmp_path, {"mine/__init__.py": source, **files})
        importlib.invalidate_caches()
        return importlib.import_module("mine")

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield write
    sys.modules.pop("mine", None)


def test_which_environment_variables_leave_the_trainer(node, tmp_path, monkeypatch):
    for name in ("NAMED", "IN_TEXT", "SECRET", "ASKED_1", "ASKED_2", "ALSO_ASKED", "CHANGED"):
        monkeypatch.setenv(f"T_{name}", "shell")
    monkeypatch.setenv("NODE_NAME", "trainer")
    script = """
        import multiprocessing, os, sys
        from rpcloader import RemoteDataLoader, WorkerPool

        os.environ.update(T_SET="script", T_CHANGED="script", CUDA_VISIBLE_DEVICES="7")
        os.environ["OMP_NUM_THREADS"] = "9"

        def look(_):
            os.getenv("T_NAMED"), os.path.expandvars("${T_IN_TEXT}/x")
            names = [n for n in os.environ if n[:2] == "T_"] + ["NODE_NAME", "OMP_NUM_THREADS"]
            seen = " ".join(f"{name}={os.environ[name]}" for name in sorted(names))
            return seen + " " + os.getenv("CUDA_VISIBLE_DEVICES", "none")

        def main():
            asked = ["T_ASKED_*", "T_ALSO_ASKED", "OMP_*"]
            with WorkerPool(sys.argv[1], env=asked, verify=False) as pool:
                loader = RemoteDataLoader([0], collate_fn=look, workers=pool)
                print(*loader)
                del os.environ["T_SET"]
                os.environ["NODE_NAME"] = "later"
                print(*loader)
                os.environ.update(T_SET="script", NODE_NAME="trainer")

        if __name__ == "__main__":
            main()
            rank = multiprocessing.get_context("spawn").Process(target=main)
            rank.start()
            rank.join()
    """
    asked = "T_ALSO_ASKED=shell T_ASKED_1=shell T_ASKED_2=shell"
    both = f"OMP_NUM_THREADS=1 {asked} T_CHANGED=script T_IN_TEXT=shell T_NAMED=shell"
    gpus = os.getenv("CUDA_VISIBLE_DEVICES", "none")
    expected = f"NODE_NAME=trainer {both} T_SET=script {gpus}\nNODE_NAME=later {both} {gpus}\n"
    assert output_of(tmp_path, script, node, fresh=True) == expected * 2


def test_env_may_give_values_even_for_a_machines_variables(node, tmp_path):
    with WorkerPool(node, env={"TMPDIR": tmp_path, "LEVEL": 3}) as pool:
        assert seen_by(pool, lambda: os.environ["TMPDIR"]) == str(tmp_path)
        assert pool.submit(os.getenv, "LEVEL").result() == "3"
    with pytest.raises(ValueError, match="no variable's name"):
        WorkerPool(node, env=["LEVEL=3"])


def test_setup_runs_once_before_a_dataset_is_built_or_unpickled(node, tmp_path):
    log = tmp_path / "log"

    class Logged(Numbers):
        def __setstate__(self, state):
            log_line(log, "unpickled")
            vars(self).update(state)

    def setup():
        log_line(log, "setup")
        torch.set_printoptions(precision=1)

    def events(action):
        log.unlink(missing_ok=True)
        action()
        return [word for [word] in read_log(log)]

    with WorkerPool(node, setup=setup) as pool:
        loader = RemoteDataLoader(Logged(2), workers=pool)
        assert events(lambda: list(loader)) == ["setup", "unpickled"]
        handles = [RemoteDataset(pool, lambda: log_line(log, "built") or [0]) for _ in range(2)]
        assert events(lambda: handles.append(pickle.loads(pickle.dumps(handles[0])))) == []
        assert events(lambda: handles.pop()[0]) == ["setup", "built"]
        joined = RemoteDataLoader(torch.utils.data.ConcatDataset(handles), workers=pool)
        assert events(lambda: list(joined)) == ["built"]
        assert pool.submit(repr, torch.tensor(0.25)).result() == "tensor(0.2)"


def test_the_table_knows_each_librarys_own_entries(tmp_path):
    script = """
        import importlib, importlib.util, warnings
        from PIL import Image
        from rpcloader.usercode.library_settings import LIBRARY_SETTINGS

        warnings.filterwarnings("ignore", "Implicitly cleaning up")  # Of torch 2.6, at exit.
        Image.init()
        for name, setting in LIBRARY_SETTINGS.items():
            if importlib.util.find_spec(setting.module.partition(".")[0]):
                setting.read(importlib.import_module(setting.module))
                assert setting.changes() is None, name
                print(name)
    """
    assert "default_collate_fn_map" in output_of(tmp_path, script)


def test_pillows_switches_follow_the_trainer_from_epoch_to_epoch(node, monkeypatch):
    file = io.BytesIO()
    Image.effect_noise((64, 64), 50).save(file, "JPEG")
    truncated = file.getvalue()[:-200]
    dataset = Made(1, lambda _: np.array(Image.open(io.BytesIO(truncated))))
    loader = RemoteDataLoader(dataset, workers=node)
    with monkeypatch.context() as patch:
        patch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
        assert [batch.shape for batch in loader] == [(1, 64, 64)]
        patch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
        with pytest.raises(Image.DecompressionBombError):
            list(loader)
    with pytest.raises(OSError, match="truncated"):
        list(loader)


def test_collation_follows_the_trainers_registry(node, monkeypatch):
    class Info(dict):
        pass

    monkeypatch.setitem(default_collate_fn_map, Info, lambda batch, **_: [*map(dict, batch)])
    monkeypatch.setitem(default_collate_fn_map, torch.Tensor, lambda batch, **_: len(batch))
    samples = [(Info(a=n), torch.ones(n)) for n in range(2)]
    assert list(RemoteDataLoader(samples, 2, workers=node)) == list(DataLoader(samples, 2))


def test_torchvisions_settings_and_safe_globals(node, monkeypatch, tmp_path):
    # Here, or a node would take seconds over them whenever it imports this file.
    import torchvision
    from torchvision import tv_tensors
    from torchvision.transforms.v2 import functional

    class Depth(tv_tensors.TVTensor):
        pass

    def look():
        depth = torch.ones(1, 2, 2).as_subclass(Depth)
        loaded = torch.load(tmp_path / "sample.pt", weights_only=True)
        kind = type(tv_tensors.Mask([[1]]) + 1).__name__
        return torchvision.get_image_backend(), kind, functional.horizontal_flip(depth), loaded.a

    torch.save(types.SimpleNamespace(a=1), tmp_path / "sample.pt")
    monkeypatch.setattr(torchvision, "_image_backend", "accimage")
    kernels = functional._utils._KERNEL_REGISTRY[functional.horizontal_flip]
    monkeypatch.setitem(kernels, Depth, lambda _: "flipped")
    with (
        tv_tensors.set_return_type("TVTensor"),
        torch.serialization.safe_globals([types.SimpleNamespace]),
    ):
        assert seen_by(node, look) == ("accimage", "Mask", "flipped", 1)


def test_a_named_variable_is_the_trainers_unless_it_lacks_it_or_per_node_says(node, monkeypatch):
    def look():
        return [os.getenv(name) for name in ("SLURM_PROCID", "NODE_NAME", "SLURM_" + str(7))]

    monkeypatch.setenv("SLURM_PROCID", "3")
    monkeypatch.setenv("SLURM_" + str(7), "not named")
    # The samples show where a node differs from the trainer, which the check would refuse.
    with WorkerPool(node, verify=False) as pool:
        assert seen_by(pool, look) == ["3", "a", None]
    monkeypatch.setenv("NODE_NAME", "trainer")
    assert seen_by(node, lambda: look()[:2]) == ["3", "trainer"]
    with WorkerPool(node, per_node=["NODE_*"], verify=False) as pool:
        assert seen_by(pool, look) == ["3", "a", None]


def test_a_global_is_the_trainers_wherever_its_default_came_from(node, project):
    mine = project(
        """
        import os
        SIZE = int(os.environ.get("IMAGE_SIZE", 224))
        FILES = [x for x in os.listdir()]
        SIZES = [x * 32 for x in (4, 7)]
        CFG = {"size": 224, "node": os.environ.get("NODE_NAME")}

        def look():
            return SIZE, SIZES, CFG
        """
    )
    mine.SIZE = mine.SIZES = mine.CFG["size"] = 384
    assert seen_by(node, mine.look) == (384, 384, {"size": 384, "node": None})


@pytest.mark.parametrize(
    ("per_node", "message"),
    [
        ("os.ROOTT", "no such global"),
        ("no_such_module.ROOT", "no such global"),
        ("__main__.ROOT", "Move the variable to a module"),
        ("A=1", "Give globals with their module"),
        ("LEVEL", "both env and per_node"),
    ],
)
def test_per_node_refuses_what_could_have_no_effect(node, per_node, message):
    with (
        pytest.raises(ValueError, match=message),
        WorkerPool(node, per_node=per_node, env="LEVEL") as pool,
    ):
        pool.submit(int)


def test_numpys_handling_of_errors_follows_the_trainer_from_epoch_to_epoch(node, project):
    mine = project("import numpy as np\ndef divide(_): return np.float64(1) / 0")
    loader = RemoteDataLoader(Made(1, mine.divide), None, workers=node)
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        list(loader)
    with np.errstate(divide="ignore"):
        assert list(loader) == [np.inf]


EDITS = {
    "a function": ("return index + 1", "return index + 1000"),
    "a method": ("return 1", "return 2"),
    "a new method": ("    def __len__", "    def __getitems__(self, _): pass\n    def __len__"),
    "a base class": ("class Data:", "class Data(dict):"),
    "half typed": ("class Data:", "class Data"),
}
EDITED = """
def label(index):
    return index + 1

class Data:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return label(index)
"""


@pytest.mark.parametrize("edit", EDITS)
def test_a_module_edited_since_its_import_does_not_run(node, project, monkeypatch, edit):
    # Only the bytecode file remembers a module's top-level statements.
    monkeypatch.setattr(sys, "dont_write_bytecode", edit not in ("a base class", "half typed"))
    mine = project(EDITED)
    Path(mine.__file__).write_text(EDITED.replace(*EDITS[edit]))
    with pytest.raises(DatasetMismatchError, match=r"__init__\.py has been edited since"):
        RemoteDataset(node, mine.Data)


def test_a_new_comment_or_an_edit_of_an_unused_module_is_no_obstacle(node, project, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    mine = project(EDITED)
    Path(mine.__file__).write_text(f"# A comment.\n{EDITED}")
    assert RemoteDataset(node, mine.Data)[0] == 1
    importlib.reload(mine)
    Path(mine.__file__).write_text(EDITED.replace(*EDITS["a function"]))
    assert seen_by(node, int) == 0


@pytest.mark.parametrize(
    "read",
    [
        "open(__file__.replace('__init__.py', 'labels.txt')).read()",
        "importlib.resources.files('mine').joinpath('labels.txt').read_text()",
        "pkgutil.get_data('mine', 'labels.txt').decode()",
    ],
)
def test_a_data_file_is_read_where_it_exists_and_explained_where_not(node, project, tmp_path, read):
    source = f"import importlib.resources, pkgutil\ndef labels(): return {read}"
    mine = project(source, **{"mine/labels.txt": "cat"})
    assert seen_by(node, mine.labels) == "cat"
    (tmp_path / "mine/labels.txt").unlink()
    with pytest.raises(FileNotFoundError) as caught:
        seen_by(node, mine.labels)
    assert "data files are not sent. Put the file" in caught.value.__notes__[0]


def test_a_handle_that_goes_on_with_old_code_says_so(node, project):
    mine = project("def make(): return [1]")
    handle = RemoteDataset(node, mine.make)
    project("def make(): return [22]")
    importlib.reload(mine)
    with pytest.warns(RpcLoaderWarning, match="mine has been reloaded.*make a new RemoteDataset"):
        assert list(RemoteDataLoader(handle, None)) == [1]


@pytest.fixture
def large_file(tmp_path, monkeypatch):
    monkeypatch.setattr(mapped_files, "_MAX_COPIED_BYTES", 1000)
    with open(tmp_path / "tokens", "wb") as file:
        np.arange(1 << 18, dtype="i4").tofile(file)
        os.fsync(file.fileno())
    return str(tmp_path / "tokens")


def on_node(node, path, array):
    def look():
        with open("/proc/self/maps") as maps:
            return path in maps.read(), np.array(array), type(array), array.flags.writeable

    with WorkerPool(node, verify=False) as pool:  # In the trainer, the file is always mapped.
        is_mapped, contents, *facts = seen_by(pool, look)
    np.testing.assert_array_equal(contents, array, strict=True)
    assert facts[0] is type(array) and (not is_mapped or facts[1] == array.flags.writeable)
    return is_mapped


@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_any_view_of_a_large_memmap_travels_as_a_path(node, large_file, mode):
    whole = np.memmap(large_file, "i4", mode, offset=64)
    grid = whole[:4096].reshape(64, 64)
    for view in (whole, whole[:-1000], whole[::-7], grid.T[3:], np.asarray(grid).view("u1")[2]):
        assert on_node(node, large_file, view)


@pytest.mark.parametrize("mode", ["r+", "w+", "c"])
def test_a_memmap_that_the_trainer_has_changed_travels_as_its_contents(node, large_file, mode):
    whole = np.memmap(large_file, "i4", mode, shape=1 << 18)

    def travels_as_contents_after_a_write():
        whole[1 << 17] = -1
        return not on_node(node, large_file, whole[5:])

    # The kernel may flush the write before we look. The next test covers that case.
    wait_until(travels_as_contents_after_a_write)
    whole.flush()
    assert not on_node(node, large_file, whole[5:])


def test_a_nodes_file_that_lacks_a_flushed_change_is_refused(node, large_file):
    whole = np.memmap(large_file, "i4", "r+")
    whole[1 << 17] = -1
    whole.flush()

    def undo_the_change():
        np.memmap(large_file, "i4", "r+")[1 << 17] = 0

    with (
        WorkerPool(node, setup=undo_the_change) as pool,
        pytest.raises(RpcLoaderError, match="not"),
    ):
        list(RemoteDataLoader([whole], collate_fn=len, workers=pool))


def test_a_managers_proxy_is_refused_by_name(node):
    with multiprocessing.Manager() as manager:
        dataset = Numbers(hook=manager.dict())
        with pytest.raises(
            pickle.PicklingError, match=r"dataset\.hook \(a DictProxy\).*plain dict"
        ):
            iter(RemoteDataLoader(dataset, workers=node))


def test_a_file_opened_on_first_use_is_named_with_a_remedy_that_works(node):
    class Lazy(Numbers):
        file = None

    class Mended(Lazy):
        def __getstate__(self):
            return vars(self) | {"file": None}

    with open(__file__, "rb") as file:
        lazy, mended = Lazy(2), Mended(2)
        lazy.file = mended.file = file
        with pytest.raises(TypeError, match=r"dataset\.file .* __getstate__ put None in its place"):
            iter(RemoteDataLoader(lazy, workers=node))
        assert len(list(RemoteDataLoader(mended, workers=node))) == 2
