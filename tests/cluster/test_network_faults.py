"""Firewalls and black holes between the sandbox's hosts, made with nftables."""

import contextlib
import time

import pytest

from tests.cluster.sandbox import wait_for
from tests.cluster.trainer import BATCHES

pytestmark = pytest.mark.cluster

NODE_TIMEOUT_S = 4
DATA_PORT = 6544
# For polling, and for a busy machine.
SLACK_S = 3


@contextlib.contextmanager
def dropping(sandbox, host, incoming='iif "eth0"', outgoing='oif "eth0"'):
    rules = f"""
    table inet fault {{
        chain incoming {{ type filter hook input priority 0; {incoming} drop; }}
        chain outgoing {{ type filter hook output priority 0; {outgoing} drop; }}
    }}
    """
    sandbox.run(host, "nft", "--file", "-", stdin=rules)
    try:
        yield
    finally:
        sandbox.run(host, "nft", "delete table inet fault")


def start_training(sandbox, training, *hosts):
    for host in hosts:
        flags = ["--host=0.0.0.0", f"--data-port={DATA_PORT}", "--workers=1"]
        launcher = sandbox.start(host, "python", "-m", "rpcloader.launch", *flags)
        launcher.wait_for_output("rpcloader listening on")
    command = [*training.command, f"--node-timeout={NODE_TIMEOUT_S}"]
    trainer = sandbox.start("gpu1", *command, env={"RPCLOADER_WORKERS": ",".join(hosts)})
    training.wait_for_batches_from(*hosts)
    return trainer


def test_work_leaves_a_black_holed_node_which_later_rejoins(sandbox, training):
    trainer = start_training(sandbox, training, "cpu1", "cpu2")
    training.hold()
    with dropping(sandbox, "cpu2"):
        training.release()
        training.wait_for(lambda: training.logged("lost cpu2"), NODE_TIMEOUT_S + SLACK_S)
        training.wait_for_batches_from("cpu1")
    training.wait_for_batches_from("cpu2")
    training.finish()
    assert trainer.wait() == 0
    assert not training.logged("lost cpu1")
    training.assert_undisturbed()


def test_a_node_frees_the_processes_of_a_black_holed_trainer(sandbox, training):
    def workers():
        return len(sandbox.pids("cpu1", "rpcloader.node")) - 1  # The fork server stays.

    trainer = start_training(sandbox, training, "cpu1")
    training.wait_for(lambda: len(training.stream()) > BATCHES)  # Heartbeats are under way.
    assert workers() > 0
    with dropping(sandbox, "gpu1"):
        cut_at = time.monotonic()
        wait_for(lambda: workers() == 0)
        assert NODE_TIMEOUT_S / 2 < time.monotonic() - cut_at < NODE_TIMEOUT_S + SLACK_S
    training.wait_for_batches_from("cpu1")
    training.finish()
    assert trainer.wait() == 0
    training.assert_undisturbed()


def test_a_firewall_on_the_data_port_costs_one_warning(sandbox, training):
    with dropping(sandbox, "gpu1", f"tcp sport {DATA_PORT}", f"tcp dport {DATA_PORT}"):
        trainer = start_training(sandbox, training, "cpu1", "cpu2")
        training.finish()
        assert trainer.wait() == 0
    [warning] = training.texts("warning")
    assert f"data port {DATA_PORT}" in warning
    training.assert_undisturbed()
