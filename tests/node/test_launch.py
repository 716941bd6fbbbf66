"""The launcher as a user meets it."""

import contextlib
import functools
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from rpcloader.net.addresses import Address
from rpcloader.net.discovery import read_announced
from rpcloader.net.keys import load_key
from rpcloader.node.arguments import parse_arguments
from tests.nodes import ROOT, dialed, is_running, wait_until

COMMAND = [sys.executable, "-m", "rpcloader.launch", "--port=0"]
HANGING_FOLDER = """
import threading
from rpcloader.net import discovery

def hang(_):
    open("hanging", "w").close()
    threading.Event().wait()

discovery.REFRESH_INTERVAL_S, discovery._WITHDRAW_WAIT_S = 0.01, 0.01
discovery.Announcement.refresh = hang
"""


@contextlib.contextmanager
def launching(*flags, **options):
    """For what `start_node` hides: defaults, and the time before the ready line."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
    with subprocess.Popen([*COMMAND, *map(str, flags)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def start_node(start_node):
    """These tests are about the real start, and few wait for torch to be imported."""
    return functools.partial(start_node, fresh=True)


def refusal(*flags):
    with launching(*flags) as process:
        out, err = process.communicate(timeout=30)
    assert (process.returncode, out) == (1, "") and "Traceback" not in err, err
    return err


def test_the_first_line_tells_how_to_reach_it(launchers):
    launcher = launchers[0]
    assert launcher.ready_line == (
        f"rpcloader listening on 127.0.0.1:{launcher.port} (data port {launcher.data_port}, "
        f"2 workers, key {load_key().fingerprint})\n"
    )


def test_the_log_has_the_keys_path_and_a_hint_about_loopback(launchers, key_file):
    log = launchers[0].log()
    assert str(key_file) in log and "add --host 0.0.0.0" in log


def test_only_the_root_process_loads_torch(launchers):
    supervisor = psutil.Process(launchers[0].pid)
    assert "libtorch" not in Path(f"/proc/{supervisor.pid}/maps").read_text()
    root = min(supervisor.children(), key=psutil.Process.create_time)
    assert "libtorch" in Path(f"/proc/{root.pid}/maps").read_text()


@pytest.mark.parametrize("flag", ["--port", "--data-port", "--metrics-port"])
def test_a_port_in_use_names_its_flag(flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        message = refusal(f"{flag}={port}")
    assert f"port {port} on 127.0.0.1 is already in use" in message and f"with {flag} " in message


def test_a_key_that_others_can_read_is_refused(tmp_path):
    path = load_key(tmp_path / "key").path
    path.chmod(0o644)
    assert f"chmod 600 {path}" in refusal("--key-file", path)


def test_an_announce_folder_that_cannot_be_made_is_refused(tmp_path):
    (tmp_path / "file").touch()
    assert "--announce needs a folder" in refusal("--announce", tmp_path / "file/pool")


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--port=65536"], "not a port"),
        (["--data-port=-1"], "not a port"),
        (["--metrics-port=http"], "not a port"),
        (["--port=7000", "--data-port=7000"], "must differ"),
        (["--workers=0"], "not a whole number"),
        (["--workers=" + "9" * 30], "not a whole number"),
        (["--idle-exit=0"], "seconds above 0"),
        (["--idle-exit=nan"], "seconds above 0"),
        (["--max-buffer-bytes=lots"], "512M or 8G"),
        (["--max-message-bytes=" + "9" * 400], "512M or 8G"),
        (["--cache-bytes=-1"], "512M or 8G"),
        (["--cache-dir="], "is empty"),
        (["--log-level=loud"], "invalid choice"),
        (["--announce="], "is empty"),
        (["--announce=@pool"], "give 'pool' here"),
        (["--announce=pool", "--advertise=0.0.0.0"], "belongs after --host"),
        (["--announce=pool", "--advertise=[::]"], "belongs after --host"),
        (["--advertise=node01"], "add --announce"),
        (["--announce=pool", "--advertise=node01:6543"], "with no port"),
        (["--num-workers=4"], "unrecognized arguments"),
    ],
)
def test_a_bad_flag_gets_advice(flags, advice, capsys):
    with pytest.raises(SystemExit) as stop:
        parse_arguments(flags)
    assert stop.value.code == 2 and advice in capsys.readouterr().err


@pytest.mark.parametrize("text", ["1610612736", "1.5G", "1536m", "1.5 GiB", "1.5gb"])
def test_sizes_take_units(text):
    assert parse_arguments(["--max-buffer-bytes", text]).max_buffer_bytes == 3 << 29


def test_the_docs_list_every_flag(capsys):
    with pytest.raises(SystemExit):
        parse_arguments(["--help"])
    flags = set(re.findall(r"^  (--[a-z-]+)", capsys.readouterr().out, re.MULTILINE))
    docs = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("commands", "cache"))
    assert "--idle-exit" in flags and [flag for flag in flags if f"`{flag}" not in docs] == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_a_stop_withdraws_the_announcement_and_leaves_nothing(start_node, tmp_path, number):
    launcher = start_node("--announce", tmp_path / "pool")
    assert read_announced(tmp_path / "pool") == [Address("127.0.0.1", launcher.port)]
    below = launcher.descendants()
    launcher.signal(number)
    assert launcher.process.wait(30) == 0
    assert list((tmp_path / "pool").iterdir()) == []
    assert below and wait_until(lambda: not any(map(is_running, below)))
    assert launcher.process.stdout.read() == ""


def test_a_launcher_clears_the_stale_entry_of_a_killed_one(start_node, tmp_path):
    start_node("--announce", tmp_path).kill()
    (left,) = tmp_path.iterdir()
    os.utime(left, (0, 0))
    start_node("--announce", tmp_path)
    wait_until(lambda: not left.exists())


def test_it_serves_on_and_stops_while_the_announce_folder_hangs(start_node, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HANGING_FOLDER)
    launcher = start_node("--announce", tmp_path / "pool", env={"PYTHONPATH": str(tmp_path)})
    wait_until((launcher.folder / "hanging").exists)
    assert not launcher.status().draining
    launcher.signal(signal.SIGTERM)
    assert launcher.process.wait(30) == 0
    assert "the announce folder doesn't answer" in launcher.log()


@pytest.mark.parametrize("nohup", [False, True])
def test_a_hangup_stops_it_unless_it_runs_under_nohup(nohup):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN if nohup else signal.SIG_DFL)
    try:
        with launching() as process:
            address = process.stdout.readline().split()[3]
            process.send_signal(signal.SIGHUP)
            if nohup:
                with dialed(address):  # By now it has dealt with the signal.
                    process.terminate()
            log = process.communicate(timeout=30)[1]
    finally:
        signal.signal(signal.SIGHUP, before)
    assert f"stopping: {'SIGTERM' if nohup else 'SIGHUP'}" in log


def test_advertise_replaces_the_announced_host(start_node, tmp_path):
    launcher = start_node("--announce", tmp_path, "--advertise=Node01-ib")
    assert read_announced(tmp_path) == [Address("node01-ib", launcher.port)]


def test_idle_exit_waits_for_the_trainer_to_leave(start_node, tmp_path):
    launcher = start_node("--idle-exit=1.5", "--announce", tmp_path)
    with dialed(launcher.address, "trainer"):
        wait_until(lambda: launcher.status().uptime_s > 2.5)
        assert not launcher.status().draining
    assert launcher.process.wait(30) == 0
    assert "no trainer for 1.5 s" in launcher.log() and read_announced(tmp_path) == []


def test_usr1_changes_nothing_and_repeated_terms_end_it_cleanly(start_node):
    launcher = start_node()
    (root,) = launcher.descendants()
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        launcher.signal(number)
        root.send_signal(number)
    assert not launcher.status().draining and is_running(root)
    # All the way through its exit, where Python puts back the default handlers.
    while launcher.process.poll() is None:
        launcher.signal(signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            launcher.process.wait(0.001)
    assert launcher.process.returncode == 0
    assert launcher.log().count("stopping: SIGTERM") == 1


def test_ctrl_c_during_the_imports_prints_nothing(tmp_path):
    (tmp_path / "zmq.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    with launching(cwd=tmp_path) as process:
        assert (*process.communicate(), process.returncode) == ("", "", -signal.SIGINT)


def test_it_serves_on_when_nobody_reads_its_output():
    read_end, write_end = os.pipe()
    os.close(read_end)
    with open(write_end, "wb") as pipe, launching(stdout=pipe) as process:
        address = re.search(r"ready line.*listening on (\S+)", process.stderr.readline())[1]
        with dialed(address):
            process.terminate()
        assert "Traceback" not in process.communicate()[1] and process.returncode == 0


def test_default_workers_follow_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})  # Of this thread only, and inherited.
    try:
        with launching() as process:
            assert ", 1 workers," in process.stdout.readline()
    finally:
        os.sched_setaffinity(0, allowed)
