"""dns:// against a real name server, with nodes that start as the image in launch/ does."""

import json
import re

import pytest

from rpcloader.net.keys import load_key
from tests.cluster.sandbox import wait_for
from tests.nodes import ROOT

pytestmark = pytest.mark.cluster

_ADDRESSES = {"cpu1": "10.77.0.3", "cpu2": "10.77.0.4"}


def start_container(sandbox, host):
    """Runs the Dockerfile's entry point, with a secret that all can read, until it is ready."""
    entry_point = re.search(r"ENTRYPOINT (.*)", (ROOT / "launch/Dockerfile").read_text())[1]
    probe = re.search(r"command: (.*)", (ROOT / "launch/kubernetes.yaml").read_text())[1]
    secret = sandbox.folder / "key"
    secret.write_text(load_key(sandbox.folder / ".config/rpcloader/key").path.read_text())
    command = json.loads(entry_point.replace("/run/secrets/rpcloader", str(sandbox.folder)))
    env = {"RPCLOADER_KEY_FILE": str(sandbox.folder / f"key-{host}")}
    assert sandbox.attempt(host, *json.loads(probe), env=env).returncode
    container = sandbox.start(host, *command, "--workers=1", env=env)
    wait_for(lambda: sandbox.attempt(host, *json.loads(probe), env=env).returncode == 0)
    return container


def test_a_trainer_follows_a_name_from_no_address_through_changes_and_an_outage(sandbox, training):
    records, resolver = sandbox.folder / "records", sandbox.folder / "resolv.conf"
    records.touch()
    resolver.write_text("nameserver 10.77.0.1\noptions timeout:1 attempts:1\n")
    flags = ["--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--local=/test/"]
    server = sandbox.start("login", "dnsmasq", *flags, f"--addn-hosts={records}")
    server.wait_for_output("started")
    [pid] = (pid for pid, line in sandbox.processes("login").items() if line.startswith("dnsmasq"))

    def publish(*hosts):
        records.write_text("".join(f"{_ADDRESSES[host]} nodes.test\n" for host in hosts))
        sandbox.run("login", "kill", "-HUP", pid)

    script = 'mount --bind "$0" /etc/resolv.conf; exec "$@"'
    resolving = ["unshare", "--mount", "sh", "-ec", script, resolver]
    training.set_step(0.02)
    sandbox.run("gpu1", "rpcloader", "key")
    env = {"RPCLOADER_WORKERS": "dns://nodes.test"}
    status = sandbox.attempt("gpu1", *resolving, "rpcloader", "status", env=env)
    assert status.returncode == 1 and "nodes.test has no address" in status.stdout
    trainer = sandbox.start("gpu1", *resolving, *training.command, env=env)
    first, _ = (start_container(sandbox, host) for host in _ADDRESSES)
    publish("cpu1")
    training.wait_for_batches_from("cpu1")
    publish("cpu1", "cpu2")
    training.wait_for_batches_from("cpu1", "cpu2")
    assert "2 of 2 nodes up" in sandbox.run("gpu1", *resolving, "rpcloader", "status", env=env)

    publish("cpu2")
    first.kill()
    server.kill()
    [warning] = training.wait_for(lambda: [w for w in training.texts("warning") if "look up" in w])
    assert "nodes.test" in warning
    training.wait_for_batches_from("cpu2")
    training.finish()
    assert trainer.wait() == 0
    training.assert_undisturbed()
