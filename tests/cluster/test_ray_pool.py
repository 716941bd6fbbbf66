"""RayPool on a real Ray of two machines. The sandbox's network has no route out."""

import re
import tempfile

import pytest

from tests.cluster.sandbox import manual_block, wait_for

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(300)]

_ADDRESSES = {"cpu1": "10.77.0.3", "cpu2": "10.77.0.4"}


@pytest.fixture
def ray(sandbox):
    """A head on cpu1 and another machine on cpu2, with one CPU each."""
    for host in _ADDRESSES:
        assert "default" not in sandbox.run(host, "ip", "route")
    before = {host: sandbox.processes(host).keys() for host in _ADDRESSES}
    # Not pytest's own folder, whose path is too long for Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as temp:
        sandbox.env |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": temp}
        sandbox.env["RAY_ADDRESS"] = f"{_ADDRESSES['cpu1']}:6379"
        sandbox.run("cpu1", "ray", "get-auth-token", "--generate")  # In the test's own home.
        roles = {
            "cpu1": ["--head", "--include-dashboard=false"],
            "cpu2": [f"--address={sandbox.env['RAY_ADDRESS']}"],
        }
        try:
            for host, role in roles.items():
                size = ["--num-cpus=1", "--object-store-memory=80000000"]
                command = ["ray", "start", "--block", f"--node-ip-address={_ADDRESSES[host]}"]
                sandbox.start(host, *command, *role, *size).wait_for_output("Ray runtime started")
            yield lambda host: kill_new(sandbox, host, before[host])
        finally:
            for host in _ADDRESSES:
                kill_new(sandbox, host, before[host])


def kill_new(sandbox, host, before):
    """All that this test has started on that host, which has process ids of its own."""
    if started := sandbox.processes(host).keys() - before:
        sandbox.attempt(host, "kill", "-KILL", *started)


def test_it_grows_outlives_a_killed_machine_and_leaves_nothing(sandbox, ray, training):
    training.set_step(0.005)
    trainer = sandbox.start("cpu1", *training.command, "--ray-cpus=1", "--max-nodes=2", "--spin")
    training.wait_for(lambda: training.logged("growing from 1 to 2 nodes"), 120)
    training.wait_for_batches_from("cpu1", "cpu2")

    ray("cpu2")
    training.wait_for(lambda: training.logged("replacing a node"))
    queued = r"job 3 has been queued .*: Ray has no machine with 1 free CPUs"
    training.wait_for(lambda: re.search(queued, "\n".join(training.texts("log"))))
    training.finish()
    assert trainer.wait() == 0
    training.assert_undisturbed()
    wait_for(lambda: not sandbox.launchers("cpu1"), 10)
    assert not list((sandbox.folder / ".cache/rpcloader").iterdir())


HOLDS_A_POOL = f"""
import os, time, ray
ray.init(os.environ.pop("RAY_ADDRESS"), runtime_env={{"env_vars": {{"OF_THE_JOB": "yes"}}}})
{manual_block("RayPool").replace("cpus=16", "cpus=1")}
pool.connections.acquire()
print("submitted by", os.getpid(), flush=True)
print("a node has", pool.submit(os.getenv, "OF_THE_JOB").result(), flush=True)
time.sleep(200)
"""


def test_ray_ends_the_nodes_if_trainer_and_manager_are_killed(sandbox, ray):
    def launchers():
        return [pid for host in _ADDRESSES for pid in sandbox.launchers(host)]

    env = {"RPCLOADER_RUN_ID": "one run"}
    first = sandbox.start("cpu1", "python", "-c", HOLDS_A_POOL, env=env)
    trainer = first.wait_for_output(r"submitted by (\d+)")[1]
    assert first.wait_for_output(r"a node has (\w+)\n")[1] == "yes"
    assert launchers()
    claims = {h: "ray::Claim" in " ".join(sandbox.processes(h).values()) for h in _ADDRESSES}
    assert claims == {"cpu1": True, "cpu2": False}

    # Another rank, on a machine that shares no folder, must not get as many nodes again.
    env["RPCLOADER_ANNOUNCE_ROOT"] = str(sandbox.folder / "elsewhere")
    other = sandbox.attempt("cpu2", "python", "-c", HOLDS_A_POOL, env=env)
    assert "another rank runs this pool already" in other.stderr

    sandbox.run(
        "cpu1", "kill", "-KILL", trainer, *sandbox.pids("cpu1", "rpcloader.elastic.manager")
    )
    wait_for(lambda: not launchers())
