"""What needs no scheduler. tests/cluster has the rest."""

import copy
import math
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import pytest

from rpcloader import NodeUnavailableError, RayPool, RemoteDataLoader, SlurmPool, WorkerPool
from rpcloader.elastic import folder
from rpcloader.elastic.folder import PoolFolder, PoolOrder, Process, Spec
from rpcloader.elastic.pace import Pace
from rpcloader.elastic.providers.sbatch_flags import parse_sbatch_flags
from rpcloader.system.processes import start_of

STORED = Path(__file__).parents[1] / "stored/samples/slurm-pool-v1.pickle"


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """With no SLURM on the PATH, whatever this machine has."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("RPCLOADER_ANNOUNCE_ROOT", str(tmp_path / "pools"))
    monkeypatch.setenv("RPCLOADER_RUN_ID", "this test")
    return tmp_path / "pools"


def test_flags_are_split_but_not_expanded():
    flags = "-pcpu -N 1 --comment '$(id); `id` *' --mem=32G"
    assert parse_sbatch_flags(flags)[3:5] == ("--comment", "$(id); `id` *")
    assert parse_sbatch_flags(["-C", "a b"]) == ("-C", "a b") and parse_sbatch_flags("") == ()


@pytest.mark.parametrize(
    ("flags", "options", "message"),
    [
        ("-N 4", {}, "each job is one node"),
        ("--array=1-8", {}, "each job is one node"),
        ("--arr=1-8", {}, "each job is one node"),
        ("-vW", {}, "submit a job and return"),
        ("-Jmine", {}, "by their name"),
        ("--wrap 'sleep 9'", {}, "its own script"),
        ("-p cpu job.sh", {}, "'job.sh' is no flag"),
        ("cpu", {}, "'cpu' is no flag"),
        ("-c 1 : -c 2", {}, "':' is no flag"),
        ("-p 'cpu", {}, "No closing quotation"),
        ("-M a,b", {}, "name one cluster"),
        ("", {"launcher_flags": "--workers many"}, "bad launcher flags: .* not a whole number"),
        ("", {"launcher_flags": "--key-file k"}, "the pool's own key"),
        ("", {"interface": ""}, "not an interface's name"),
        ("", {"wrap": "run 'image"}, "can't split wrap"),
        ("", {"max_nodes": 0}, "max_nodes must be a whole number"),
        ("", {"max_nodes": "8"}, "max_nodes must be a whole number"),
        ("", {"min_nodes": 4, "workers": "local"}, "there can be only 3"),
        ("", {"workers": "inline"}, "inline"),
        ("", {"node_timeout": 0}, "node_timeout must be"),
    ],
)
def test_mistakes(flags, options, message):
    with pytest.raises(ValueError, match=message):
        SlurmPool(flags, **{"max_nodes": 2} | options)


def test_a_ray_pool_needs_whole_cpus_and_ray(monkeypatch):
    with pytest.raises(ValueError, match="cpus must be a whole number"):
        RayPool(cpus=0.5, max_nodes=1)
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r"rpcloader\[ray\]"):
        RayPool(cpus=1, max_nodes=1)


def test_the_queue_has_no_timeout_unless_one_is_given():
    assert SlurmPool("", max_nodes=1).connections.options.connect_timeout == math.inf
    assert SlurmPool("", max_nodes=1, connect_timeout=5).connections.options.connect_timeout == 5


def test_a_copy_is_the_same_pool_and_nothing_is_asked_for_before_its_use(root):
    pool = SlurmPool("-p cpu", max_nodes=2, workers="local", setup=lambda: None)
    loader = RemoteDataLoader(range(4), workers=pool)
    assert pickle.loads(pickle.dumps(loader)).workers is pool is copy.deepcopy(loader).workers
    assert isinstance(pool, WorkerPool) and not root.exists()


def test_a_stored_pool_opens():
    pool = pickle.loads(STORED.read_bytes())
    assert repr(pool) == "SlurmPool(up to 8 SLURM nodes, local)"
    assert pool.connections.order.sbatch_flags == ("-p", "cpu") and pool.connections.options.encrypt


def test_a_missing_sbatch_is_raised_although_another_node_serves(root, node):
    with SlurmPool("", max_nodes=1, workers=node) as pool:
        loader = RemoteDataLoader(range(4), workers=pool)
        with pytest.raises(NodeUnavailableError, match=r"can't run sbatch: .* PATH"):
            list(loader)
    assert not list(root.iterdir())


def test_a_folder_that_cannot_be_made_is_explained(root):
    root.write_text("")
    with pytest.raises(NodeUnavailableError, match=r"can't use the pool's folder.*ANNOUNCE_ROOT"):
        SlurmPool("", max_nodes=1).submit(int).result()


@pytest.mark.parametrize(
    ("ours", "theirs", "is_shared"),
    [
        ({"SLURM_JOB_ID": "7", "RANK": "0"}, {"SLURM_JOB_ID": "7", "RANK": "1"}, True),
        ({"SLURM_JOB_ID": "7"}, {"SLURM_JOB_ID": "8"}, False),
        ({"SLURM_JOB_ID": "7"}, {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": "1"}, False),
        ({"MASTER_ADDR": "a", "MASTER_PORT": "1"}, {"MASTER_ADDR": "a", "MASTER_PORT": "1"}, True),
        ({"MASTER_ADDR": "a", "MASTER_PORT": "1"}, {"MASTER_ADDR": "a", "MASTER_PORT": "2"}, False),
    ],
)
def test_which_processes_share_a_pool(monkeypatch, ours, theirs, is_shared):
    def path_under(variables):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", dict(variables))
            return PoolFolder.of(Spec(PoolOrder("slurm", 1), 1, "key", (), Pace())).path

    assert (path_under(ours) == path_under(theirs)) == is_shared


def test_a_manager_is_alive_until_it_is_silent_or_seen_to_be_dead(tmp_path):
    clock = folder.Clock(tmp_path / "clock", 60)
    clock.tick(None)
    folder.write(tmp_path / "beat", Process("another machine", 1, ""))
    # The stamps come from a clock that is hours off, and one that is set back.
    for stamp, passed_s, is_alive in [(9, 0, True), (9, 59, True), (9, 2, False), (5, 0, True)]:
        os.utime(tmp_path / "beat", (stamp, stamp))
        clock.now += passed_s
        assert folder.manager_is_alive(tmp_path, clock, 60) == is_alive
    with subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE) as child:
        process = Process(Process.own().machine, child.pid, start_of(child.pid))
        folder.write(tmp_path / "beat", process)
        assert folder.manager_is_alive(tmp_path, clock, 60)
    assert not folder.manager_is_alive(tmp_path, clock, 60)


def test_only_the_folders_of_long_dead_pools_are_swept(root):
    old, fresh, other = (root / name for name in ("pool-" + "0" * 16, "pool-" + "1" * 16, "mine"))
    for path in (old, fresh, other):
        (path / "manager-1").mkdir(parents=True)
        (path / "manager-1/beat").touch()
    later = time.time() + 2 * 86400
    os.utime(fresh / "manager-1/beat", (later, later))
    PoolFolder(fresh).sweep_neighbours(later)
    assert sorted(root.iterdir()) == [other, fresh]
