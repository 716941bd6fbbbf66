"""A controller and a file server that fail for a while, which a real SLURM won't do on request."""

import os
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import msgspec
import pytest

from rpcloader import NodeUnavailableError
from rpcloader.elastic import folder
from rpcloader.elastic.folder import MemberReport, PoolFolder, PoolOrder, Process, Spec
from rpcloader.elastic.manager import Manager
from rpcloader.elastic.member import Member, Meter
from rpcloader.elastic.pace import Pace
from rpcloader.elastic.provider import JobStage, PassingError, ProviderError
from rpcloader.elastic.providers import slurm_provider
from rpcloader.elastic.providers.sbatch_flags import parse_sbatch_flags
from rpcloader.elastic.providers.slurm_job import ManagerWatch
from rpcloader.elastic.providers.slurm_provider import SlurmProvider
from rpcloader.net.addresses import Address
from rpcloader.net.discovery import Announcement, read_announced
from tests.nodes import wait_until

SPEC = Spec(PoolOrder("slurm", 1), 1, "key", (), Pace(), "rpcloader-first")


class Slurm:
    """Commands that note their calls, and then run what the test has given them."""

    TIMES_OUT = "echo Socket timed out >&2; exit 1"

    def __init__(self, path):
        self._path = path
        self.set(sbatch="echo 7", squeue="echo '7|PENDING|1|UNLIMITED|Priority'", scancel="")

    def set(self, **scripts):
        for name, script in scripts.items():
            note = f'echo {name} "$@" >>{self._path}/calls'
            (self._path / name).write_text(f"#!/bin/sh\n{note}\n{script}\n")
            (self._path / name).chmod(0o755)

    def calls(self, name):
        lines = (self._path / "calls").read_text().splitlines()
        return [line for line in lines if line.startswith(name)]


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    return Slurm(tmp_path)


@pytest.fixture
def pool(tmp_path):
    pool = PoolFolder(tmp_path / "pool")
    pool.create()
    return pool


@pytest.fixture
def manager(pool):
    path = pool.claim_after(None)
    folder.write(path / "spec", SPEC)
    folder.write(path / "beat", Process.own())
    return path


def test_nothing_is_submitted_while_an_earlier_try_may_have_gone_through(slurm, manager):
    provider = SlurmProvider(SPEC, manager)
    slurm.set(sbatch=slurm.TIMES_OUT, squeue=slurm.TIMES_OUT)
    for _ in range(3):
        with pytest.raises(ProviderError, match="timed out"):
            provider.submit()
    assert len(slurm.calls("sbatch")) == 1
    slurm.set(sbatch="echo 8", squeue="echo '7|PENDING|1|UNLIMITED|Priority'")
    assert provider.submit() == "8" and slurm.calls("scancel")[0].endswith(" 7")


def test_a_launcher_is_found_while_squeue_fails_slowly(slurm, manager):
    provider = SlurmProvider(SPEC, manager)
    provider.submit()
    slurm.set(squeue=slurm.TIMES_OUT)
    with pytest.raises(ProviderError):
        provider.jobs(time.monotonic() - 10, False)  # As if the call took that long.
    folder.write(manager / "7.address", Address("node", 1))
    assert provider.jobs(time.monotonic(), False)["7"].address == Address("node", 1)


def test_a_job_does_not_serve_a_later_pool_in_the_same_place(manager):
    watch = ManagerWatch(manager, SPEC, "7")
    assert watch.is_wanted()
    folder.write(manager / "spec", msgspec.structs.replace(SPEC, job_name="rpcloader-second"))
    assert not watch.is_wanted()


@pytest.mark.parametrize("give_up_s", [600, 0])
def test_a_job_bears_a_full_disk_for_a_while(manager, give_up_s):
    spec = msgspec.structs.replace(SPEC, pace=Pace(give_up_s=give_up_s))
    (manager / "7.clock").symlink_to("/dev/full")
    assert ManagerWatch(manager, spec, "7").is_wanted() == bool(give_up_s)


def test_a_stall_of_the_file_server_is_nobodys_silence(manager):
    clock = folder.Clock(manager / "7.clock", 60)
    clock.now -= 100
    assert folder.manager_is_alive(manager, clock, 60)
    clock.tick(None)
    assert folder.manager_is_alive(manager, clock, 60)
    clock.now += 61
    assert not folder.manager_is_alive(manager, clock, 60)


def test_a_name_that_nfs_remembers_as_missing_is_found_by_listing_its_folder(manager, monkeypatch):
    def list_and_refresh(path):
        folder.write(manager / "state", 1)
        return os.listdir(path)

    monkeypatch.setattr(folder, "names_in", list_and_refresh)
    assert folder.read(manager / "state", int)[0] == 1


def test_a_manager_outlasts_a_folder_that_cannot_be_read(pool, manager):
    folder.write(pool.members / "a", MemberReport(Process.own(), Meter().read(set()), [], {}))
    running = Manager(manager, SPEC)
    assert running._is_needed()
    moved = pool.path.rename(pool.path.with_name("moved"))
    pool.path.touch()
    assert running._is_needed()
    pool.path.unlink()
    moved.rename(pool.path)
    (pool.members / "a").unlink()
    assert not running._is_needed()


def test_a_pools_nodes_are_found_whatever_the_file_servers_time(pool, monkeypatch):
    ahead = time.time() + 3600
    monkeypatch.setattr(time, "time", lambda: ahead)
    Announcement(pool.nodes, Address("node", 1), by_own_clock=True)
    assert read_announced(pool.nodes) == [Address("node", 1)]


class Trainer:
    """What a Member sees of an I/O thread with one node."""

    is_connected = True

    def is_closed(self):
        return False

    def has_connected_node(self):
        return self.is_connected

    def node_names(self):
        return {"node"}

    def node_conditions(self):
        return [], {}, None


def test_patience_with_refusals_runs_from_the_loss_of_the_last_node(slurm, pool):
    pace = Pace(beat_s=0.02, busy_poll_s=0.02, patience_s=0.1, give_up_s=2)
    trainer = Trainer()
    member = Member(pool, msgspec.structs.replace(SPEC, pace=pace), Meter(), trainer)
    member.start()
    try:
        wait_until(lambda: any(pool.path.glob("*/state")))
        slurm.set(sbatch=slurm.TIMES_OUT, squeue="")
        wait_until(lambda: len(slurm.calls("sbatch")) > 2 + pace.give_up_s / pace.patience_s)
        trainer.is_connected = False
        member.check()
        with pytest.raises(NodeUnavailableError, match="timed out"):
            wait_until(member.check)
    finally:
        member.stop()


def test_a_manager_that_never_answers_is_named_and_then_given_up(pool, manager, caplog):
    spec = msgspec.structs.replace(SPEC, pace=Pace(beat_s=0.02, patience_s=0.1, give_up_s=0.2))
    trainer = Trainer()
    trainer.is_connected = False
    member = Member(pool, spec, Meter(), trainer)  # The fixture's manager is alive, and mute.
    starting = threading.Thread(target=member.start, daemon=True)
    starting.start()
    try:
        wait_until(lambda: not starting.is_alive(), 10)
        assert "manager has not answered" in caplog.text and str(pool.path) in caplog.text
        with pytest.raises(NodeUnavailableError, match="manager has not answered"):
            wait_until(member.check)
    finally:
        (pool.members / "another").touch()  # So it doesn't wait for the manager to end.
        member.stop()


def test_jobs_that_cannot_be_cancelled_are_named(slurm, pool, caplog):
    member = Member(pool, SPEC, Meter(), Trainer())
    member.start()
    slurm.set(scancel=slurm.TIMES_OUT)
    before = len(slurm.calls("scancel"))
    member.stop()
    assert len(slurm.calls("scancel")) == before + 2 and "`scancel --name=rpcloader-" in caplog.text
    assert not pool.path.exists()


@pytest.mark.parametrize(
    ("words", "may_pass"),
    [
        ("Batch job submission failed: Socket timed out on send/recv operation", True),
        ("Batch job submission failed: Unable to contact slurm controller (connect failure)", True),
        ("QOSMaxSubmitJobPerUserLimit", True),
        ("QOSMaxWallDurationPerJobLimit; Job violates QOS policy (job submit limit, ...)", False),
        ("invalid partition specified: nowhere", False),
    ],
)
def test_which_refusals_may_pass(slurm, manager, words, may_pass):
    slurm.set(sbatch=f"echo 'sbatch: error: {words}' >&2; exit 1")
    with pytest.raises(ProviderError) as raised:
        SlurmProvider(SPEC, manager).submit()
    assert isinstance(raised.value, PassingError) == may_pass


def test_squeue_is_asked_ever_less_often_while_a_job_is_queued(slurm, manager, monkeypatch):
    provider, now = SlurmProvider(SPEC, manager), 0
    monkeypatch.setattr(slurm_provider, "time", SimpleNamespace(monotonic=lambda: now))
    provider.submit()
    for now in range(3600):
        provider.jobs(now, False)
    assert 30 <= len(slurm.calls("squeue")) <= 50
    folder.write(manager / "7.address", Address("node", 1))
    slurm.set(squeue="echo '7|RUNNING|4|10:00|None'")
    assert provider.jobs(now, False)["7"].address == Address("node", 1)
    now += 5
    assert provider.jobs(now, False)["7"].ends_at <= now + 600


@pytest.mark.parametrize(
    ("state", "is_cancelled"),
    [("RUNNING", True), ("SUSPENDED", True), ("TIMEOUT", False), ("COMPLETING", False)],
)
def test_only_live_jobs_are_cancelled_and_by_id_alone(slurm, manager, state, is_cancelled):
    provider = SlurmProvider(SPEC, manager)
    provider.submit()
    slurm.set(squeue=f"echo '7|{state}|1|1:00|None'")
    provider.jobs(time.monotonic(), False)
    provider.release(["7"])
    provider.close()
    assert slurm.calls("scancel") == ["scancel --quiet 7"] * is_cancelled


@pytest.mark.parametrize("flags", [("-M", "cpus"), ("-vMcpus",), ("--clusters=cpus",)])
def test_all_three_commands_go_to_the_named_cluster(slurm, manager, flags):
    order = PoolOrder("slurm", 1, parse_sbatch_flags(flags))
    provider = SlurmProvider(msgspec.structs.replace(SPEC, order=order), manager)
    slurm.set(sbatch="echo '7;cpus'", squeue="echo CLUSTER: cpus; echo '7|RUNNING|1|1:00|None'")
    assert provider.jobs(time.monotonic(), False) == {} and provider.submit() == "7"
    provider.close()
    assert "--clusters=cpus" in slurm.calls("squeue")[0] and "cpus" in slurm.calls("sbatch")[0]
    assert slurm.calls("scancel")[-1] == "scancel --quiet --clusters=cpus 7"


@pytest.mark.parametrize("states", [["REVOKED"], ["REVOKED", "RUNNING"], ["RUNNING", "REVOKED"]])
def test_a_job_that_a_sibling_cluster_runs_keeps_its_node(slurm, manager, states):
    provider = SlurmProvider(SPEC, manager)
    provider.submit()
    folder.write(manager / "7.address", Address("node", 1))
    slurm.set(squeue="; ".join(f"echo '7|{state}|1|1:00|None'" for state in states))
    job = provider.jobs(time.monotonic(), False)["7"]
    assert (job.stage, job.address) == (JobStage.RUNNING, Address("node", 1))
    assert "--federation" in slurm.calls("squeue")[0]


def test_the_manager_closes_its_log_before_it_removes_that_folder(pool, manager, tmp_path):
    """NFS would keep the open file under another name, and the folder with it."""
    code = f"""if True:
        import os, pathlib
        from rpcloader.elastic import folder, manager
        def note_open_files(_):
            open_files = [os.path.realpath(f"/proc/self/fd/{{n}}") for n in range(20)]
            pathlib.Path({str(tmp_path / "open")!r}).write_text(" ".join(open_files))
        folder.remove_manager = note_open_files
        path = pathlib.Path({str(manager)!r})
        manager.Manager(path, folder.read(path / "spec", folder.Spec)[0]).run()
    """
    with (manager / "log").open("w") as log:
        subprocess.run([sys.executable, "-c", code], stdout=log, stderr=log, check=True)
    assert str(manager) not in (tmp_path / "open").read_text()
