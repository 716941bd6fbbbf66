"""launch/ssh-pool against a real sshd."""

import stat

import pytest

from rpcloader.net.keys import load_key
from tests.cluster.sandbox import wait_for
from tests.cluster.sshd import NODES, Ssh
from tests.cluster.trainer import UNCHANGED

pytestmark = pytest.mark.cluster

KEY = ".config/rpcloader/key"
RECORD = ".cache/rpcloader/ssh-default-cpu1.pid"


@pytest.fixture
def ssh(sandbox):
    ssh = Ssh(sandbox)
    yield ssh
    ssh.close()


def test_copy_key_start_train_and_stop(sandbox, ssh, training):
    hosts = ["root@cpu1", "alias"]
    ssh.pool_ok("copy-key", *hosts)
    workers = ssh.pool_ok("start", *hosts, "--", "--workers", "1")
    assert workers.split() == ["cpu1:6543", "cpu2:6543"]
    assert ssh.pool_ok("status", *hosts).count(", 1 workers,") == 2
    trainer = sandbox.start("gpu1", *training.command, env={"RPCLOADER_WORKERS": workers})
    training.wait_for_batches_from(*NODES)
    training.finish()
    assert trainer.wait() == 0
    assert not training.events("warning")
    training.assert_undisturbed()
    command = ["rpcloader", "run", "--workers", workers, "--", "python", "-c", UNCHANGED]
    assert "made on cpu" in sandbox.run("gpu1", *command)
    ssh.pool_ok("stop", *hosts)
    for host in NODES:
        assert not sandbox.pids(host, "rpcloader")
        assert not list(ssh.home(host).rglob("*.pid"))
    status = ssh.pool("status", "cpu1")
    assert (status.returncode, status.stderr) == (1, "cpu1: not running\n")


def test_one_tunnel_carries_the_same_batches_with_one_warning(sandbox, ssh, training):
    ssh.pool_ok("copy-key", "cpu1")
    # The data port is on cpu1's loopback, which the trainer's host has no way to reach.
    ssh.pool_ok("start", "cpu1", "--", "--host", "127.0.0.1")
    sandbox.start("gpu1", *ssh.command, "-N", "-L", "7001:127.0.0.1:6543", "cpu1")
    training.finish()
    trainer = sandbox.start("gpu1", *training.command, env={"RPCLOADER_WORKERS": "localhost:7001"})
    assert trainer.wait() == 0
    [warning] = training.texts("warning")
    assert "data port" in warning
    assert {event["host"] for event in training.events("batch")} == {"cpu1"}
    training.assert_undisturbed()


def test_on_loopback_a_second_start_is_harmless_and_stop_spares_other_launchers(sandbox, ssh):
    def pool(command, *arguments):
        return ssh.pool_ok(command, "127.0.0.1", *arguments, on="cpu1")

    pool("copy-key")
    by_hand = sandbox.start("cpu1", "python", "-m", "rpcloader.launch", "--port=0")
    by_hand.wait_for_output("rpcloader listening on")
    pool("start", "--name", "other", "--", "--port=0")
    others = sandbox.launchers("cpu1")
    assert len(others) == 2
    assert pool("start", "127.0.0.1", "--", "--port=0") == pool("start", "--", "--port=0")
    assert len(sandbox.launchers("cpu1")) == 3
    pool("stop")
    pool("stop")
    assert sandbox.launchers("cpu1") == others


def test_start_prints_the_one_address_that_a_launcher_listens_on(sandbox, ssh):
    address = sandbox.run("cpu1", "hostname", "-I").split()[0]
    ssh.pool_ok("copy-key", "cpu1")
    assert ssh.pool_ok("start", "cpu1", "--", "--host", address) == f"{address}:6543"


def test_stop_spares_a_process_that_has_the_id_of_a_dead_launcher(sandbox, ssh):
    ssh.pool_ok("copy-key", "cpu1")
    ssh.pool_ok("start", "cpu1")
    record = ssh.home("cpu1") / RECORD
    pid, identity = record.read_text().split(maxsplit=1)
    sandbox.run("cpu1", "kill", "-KILL", pid)
    wait_for(lambda: not sandbox.pids("cpu1", "rpcloader"))
    bystander = sandbox.start("cpu1", "sh", "-c", "echo $$; exec sleep 100")
    bystander_pid = int(bystander.wait_for_output(r"\d+\n")[0])
    record.write_text(f"{bystander_pid} {identity}")
    ssh.pool_ok("stop", "cpu1")
    assert bystander_pid in sandbox.processes("cpu1")
    assert not record.exists()


def test_stop_ends_a_frozen_launcher(sandbox, ssh):
    ssh.pool_ok("copy-key", "cpu1")
    ssh.pool_ok("start", "cpu1")
    sandbox.run("cpu1", "kill", "-STOP", *sandbox.launchers("cpu1"))
    ssh.pool_ok("stop", "cpu1")
    assert not sandbox.launchers("cpu1")


def test_the_key_is_copied_privately_and_another_is_replaced_only_on_request(sandbox, ssh):
    ours, theirs = sandbox.folder / KEY, ssh.home("cpu1") / KEY
    assert "run ssh-pool copy-key first" in ssh.pool("start", "cpu1").stderr
    assert not theirs.exists()
    ssh.pool_ok("copy-key", "cpu1")
    ssh.pool_ok("copy-key", "cpu1")
    old = theirs.read_text()
    assert old == ours.read_text()
    assert stat.S_IMODE(theirs.stat().st_mode) == 0o600

    ours.unlink()
    refused = ssh.pool("copy-key", "cpu1")
    assert refused.returncode == 1
    assert "add --replace" in refused.stderr
    assert ssh.pool("start", "cpu1").returncode == 1
    assert theirs.read_text() == old
    ssh.pool_ok("copy-key", "--replace", "cpu1")
    assert theirs.read_text() == ours.read_text() != old
    assert list(theirs.parent.iterdir()) == [theirs]


def test_a_key_copied_by_hand_is_accepted(sandbox, ssh):
    ours = sandbox.folder / KEY
    load_key(ours)
    command = "umask 077; mkdir -p ~/.config/rpcloader; cat > ~/.config/rpcloader/key"
    sandbox.run("gpu1", *ssh.command, "cpu1", command, stdin=ours.read_text())
    assert ssh.pool_ok("start", "cpu1") == "cpu1:6543"


def test_paths_and_flags_reach_the_node_as_typed(sandbox, ssh):
    folder = ssh.home("cpu1") / "it's $HOME; *"
    ssh.pool_ok("copy-key", "--key-file", folder / "key", "cpu1")
    ssh.pool_ok("start", "--key-file", folder / "key", "cpu1", "--", "--announce", folder)
    assert sorted(entry.name[:9] for entry in folder.iterdir()) == ["cpu1_6543", "key"]


def test_failed_hosts_are_named_and_the_others_serve(sandbox, ssh):
    ssh.pool_ok("copy-key", *NODES)
    rival = sandbox.start("cpu1", "python", "-m", "rpcloader.launch")
    rival.wait_for_output("rpcloader listening on")
    result = ssh.pool("start", "cpu1", "login", "cpu2")  # No sshd runs on login.
    assert (result.returncode, result.stdout) == (1, "cpu2:6543\n")
    assert "cpu1: the launcher did not start: rpcloader: error: port 6543" in result.stderr
    assert "login: ssh: connect to host login" in result.stderr
    assert not (ssh.home("cpu1") / RECORD).exists()
    assert rival.is_running()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["restart", "cpu1"], "usage:"),
        (["start"], "name at least one host"),
        (["start", "cpu1", "--name"], "--name needs a value"),
        (["start", "cpu1", "--name", "a/b"], "--name takes"),
        (["start", "cpu1", "--port", "1"], "flags go after --"),
        (["start", "cpu1", "--python", "missing"], "cpu1: missing can't import rpcloader"),
    ],
)
def test_mistakes_are_explained(ssh, arguments, message):
    result = ssh.pool(*arguments)
    assert result.returncode != 0
    assert message in result.stderr
    assert not result.stdout
