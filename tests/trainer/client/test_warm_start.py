"""A new loader starts from the last one's connections and imports, and from nothing else of it."""

import importlib
import os
import sys

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import rpcloader
from rpcloader import RemoteDataLoader, WorkerPool
from rpcloader.trainer.client import warm_start
from tests.nodes import is_running, local_nodes, wait_until
from tests.scripts import running, write_files

SOURCE = """
    import os

    with open({log!r}, "a") as log:
        log.write("imported\\n")
    SCALE = 1

    class Scaled:
        def __init__(self, offset=0):
            self.offset = offset

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return index * int(SCALE) + self.offset + int(os.environ.get("WARM_EXTRA", {extra}))
"""


class Project:
    """A module of the user's that counts how often any process has imported it."""

    def __init__(self, folder):
        self._folder = folder
        self.write(extra=0)
        self.module = importlib.import_module("counts_imports")

    def write(self, extra):
        text = SOURCE.format(log=str(self._folder / "log"), extra=extra)
        write_files(self._folder, {"counts_imports.py": text})

    def imports(self):
        return len((self._folder / "log").read_text().splitlines())

    def read(self, workers, offset=0):
        with RemoteDataLoader(self.module.Scaled(offset), None, workers=workers) as loader:
            return list(loader)


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield Project(tmp_path)
    del sys.modules["counts_imports"]


def test_later_loaders_import_nothing_and_see_the_new_dataset_and_globals(project, node):
    assert project.read(node) == [0, 1]
    project.module.SCALE = 10
    assert project.read(node, offset=3) == [3, 13]
    project.module.SCALE = 1
    with rpcloader.install(node):
        assert list(DataLoader(project.module.Scaled(5), None, num_workers=1)) == [5, 6]
    assert project.imports() == 2  # Once here, and once on the node.


def test_a_shared_value_that_was_replaced_is_no_longer_followed(project, node):
    old = project.module.SCALE = torch.tensor(1).share_memory_()
    assert project.read(node) == [0, 1]
    project.module.SCALE = torch.tensor(1).share_memory_()
    old.fill_(9)
    assert project.read(node) == [0, 1]
    del project.module.SCALE  # The module outlives the test, and the tensor has a descriptor.


def test_a_reloaded_module_is_imported_again(project, node):
    assert project.read(node) == [0, 1]
    project.write(extra=100)
    importlib.reload(project.module)
    assert project.read(node) == [100, 101]


def test_a_local_node_is_kept_unless_its_environment_is_outdated(project, monkeypatch):
    monkeypatch.setenv("WARM_EXTRA", "7")
    assert project.read("local:1") == [7, 8]
    first = local_nodes()
    assert project.read("local:1") == [7, 8] and local_nodes() == first and project.imports() == 2
    monkeypatch.delenv("WARM_EXTRA")
    assert project.read("local:1") == [0, 1] and not any(map(is_running, first))


def test_only_the_imports_are_kept_and_only_for_a_while(project, launchers, monkeypatch):
    launcher = launchers[0]
    launcher.wait_until_unused()
    monkeypatch.setattr(warm_start, "_CHECKS_PER_KEEP", 1000)
    project.read(launcher.address)
    wait_until(lambda: len(launcher.descendants()) == 2)  # The fork server, and one template.
    monkeypatch.setattr(warm_start, "_KEEP_S", 0.1)
    launcher.wait_until_unused()


@pytest.mark.parametrize("ending", ["closed", "dropped"])
def test_nothing_is_kept_beyond_the_users_own_pool(project, launchers, ending):
    pool = WorkerPool(launchers[0].address)
    assert project.read(pool) == project.read(pool) and project.imports() == 2
    if ending == "closed":
        pool.close()
    del pool
    launchers[0].wait_until_unused()


def test_a_pools_setup_runs_for_each_loader(project, node, tmp_path):
    runs = str(tmp_path / "runs")
    os.mkdir(runs)
    with WorkerPool(node, setup=lambda: os.mkdir(f"{runs}/{os.getpid()}")) as pool:
        assert project.read(pool) == project.read(pool)
    assert len(os.listdir(runs)) == 2


def test_a_fork_starts_its_own_node_and_all_end_with_the_program(tmp_path):
    script = """
        import os, psutil
        from rpcloader import RemoteDataLoader

        def read():
            print(*RemoteDataLoader(range(2), None, workers="local:1"))

        read()
        if os.fork() == 0:
            read()
            print(len(psutil.Process().children()))
            os._exit(0)
        os.wait()
        input("waiting\\n")
    """
    with running(tmp_path, script) as trainer:
        assert [trainer.stdout.readline() for _ in range(4)] == [
            *["0 1\n"] * 2,
            "1\n",
            "waiting\n",
        ]
        kept = psutil.Process(trainer.pid).children(recursive=True)
        trainer.communicate("\n")
    assert kept and trainer.returncode == 0
    wait_until(lambda: not any(map(is_running, kept)))
