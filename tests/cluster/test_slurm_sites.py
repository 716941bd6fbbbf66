"""What real sites do to a pool: prologs, epilogs, a busy controller, containers, two networks."""

import contextlib
import sys

import pytest

from tests.cluster.sandbox import wait_for
from tests.scripts import write_files

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(300)]

HOLDS_A_POOL = """
import logging, os, time, rpcloader
logging.basicConfig(level=logging.INFO)
pool = rpcloader.SlurmPool("-p cpu -c 1 --mem 1G", max_nodes=1)
print("served by job", pool.submit(os.getenv, "SLURM_JOB_ID").result(), flush=True)
time.sleep(200)
"""


@contextlib.contextmanager
def present(path):
    path.touch()
    try:
        yield
    finally:
        path.unlink()


@pytest.fixture
def hooks(sandbox):
    """No job starts while the file fail-prolog exists. None completes while hold-epilog does."""
    scripts = {
        "PrologSlurmctld": f"[ ! -e {sandbox.folder}/fail-prolog ]",
        "Epilog": f"while [ -e {sandbox.folder}/hold-epilog ]; do /bin/sleep 0.2; done",
    }
    for name, script in scripts.items():
        (sandbox.root / name).write_text(f"#!/bin/sh\n{script}\n")
        (sandbox.root / name).chmod(0o755)
    path = sandbox.root / "slurm.conf"
    before = path.read_text()

    def configure(text):
        path.write_text(text)
        # SLURM 22.05 notices a new prolog only as its controller starts.
        sandbox.run("login", "kill", (sandbox.root / "login/slurmctld.pid").read_text().strip())
        wait_for(lambda: "slurmctld" not in " ".join(sandbox.processes("login").values()))
        sandbox.run("login", "slurmctld")
        sandbox.run("login", "scontrol", "reconfigure")
        wait_for(lambda: sandbox.attempt("login", "srun", "-pcpu", "-N2", "true").returncode == 0)

    configure(before + "".join(f"{name}={sandbox.root / name}\n" for name in scripts))
    yield
    configure(before)


def test_a_failing_prolog_slows_submissions_and_a_long_epilog_delays_no_replacement(
    sandbox, hooks, slurm
):
    with present(sandbox.folder / "fail-prolog"):
        trainer = sandbox.start("login", "python", "-c", HOLDS_A_POOL)
        wait_for(lambda: "in a row" in trainer.output() or len(slurm.pool_jobs("all")) > 4)
        assert "WARNING:rpcloader.elastic:3 jobs in a row ended as they started" in trainer.output()
    job = trainer.wait_for_output(r"served by job (\d+)\n")[1]
    with present(sandbox.folder / "hold-epilog"):
        slurm("scancel", job)
        wait_for(lambda: slurm.pool_jobs().keys() - {job}, 20)
        assert slurm.field(job, "JobState") == "COMPLETING"
    assert "scancel failed" not in trainer.output()


def test_a_controller_that_times_out_at_the_first_job_ends_no_run(sandbox, slurm):
    controller = (sandbox.root / "login/slurmctld.pid").read_text().strip()
    impatient = sandbox.folder / "slurm.conf"
    impatient.write_text((sandbox.root / "slurm.conf").read_text() + "MessageTimeout=2\n")
    sandbox.run("login", "kill", "-STOP", controller)
    try:
        trainer = sandbox.start(
            "login", "env", f"SLURM_CONF={impatient}", "python", "-c", HOLDS_A_POOL
        )
        trainer.wait_for_output("Socket timed out")
    finally:
        sandbox.run("login", "kill", "-CONT", controller)
    job = trainer.wait_for_output(r"served by job (\d+)\n")[1]
    assert list(slurm.pool_jobs()) == [job]


@pytest.fixture
def second_network(sandbox):
    """An address of cpu1 that its name doesn't lead to."""
    sandbox.run("cpu1", "ip", "link", "add", "ib0", "up", "type", "bridge")
    sandbox.run("cpu1", "ip", "address", "add", "10.78.0.3/32", "dev", "ib0")
    sandbox.run("login", "ip", "route", "add", "10.78.0.3", "via", "10.77.0.3")
    yield "10.78.0.3"
    sandbox.run("login", "ip", "route", "delete", "10.78.0.3")
    sandbox.run("cpu1", "ip", "link", "delete", "ib0")


DESCRIBES_ITS_NODE = """
    import os, torch
    from rpcloader.system import limits

    def describe(_):
        marks = os.getenv("in_image".upper()), os.getenv("own_python".upper())
        found = *marks, limits.memory_limit() >> 20, os.path.isdir("disk-image")
        return f"{found} {os.getpid()}"  # The check of nodes skips what differs by process.

    print(*torch.utils.data.DataLoader([0], num_workers=1, collate_fn=describe))
"""


def test_a_launcher_runs_in_a_container_on_another_network_within_its_jobs_memory(
    sandbox, slurm, second_network
):
    python = f'#!/bin/sh\nOWN_PYTHON=yes exec {sys.executable} "$@"\n'
    write_files(sandbox.folder, {"train.py": DESCRIBES_ITS_NODE, "node's python": python})
    (sandbox.folder / "node's python").chmod(0o755)
    flags = ["--slurm", "-p cpu -w cpu1 -c 1 --mem 1G", "--max-nodes", "1", "--interface", "ib*"]
    # `env -i` stands for a container that starts with a clean environment.
    flags += ["--wrap", "env -i IN_IMAGE=image", "--python", sandbox.folder / "node's python"]
    flags += ["--launcher-flags", "--cache-dir disk-$IN_IMAGE"]
    trainer = sandbox.start("login", "rpcloader", "run", *flags, "--", "python", "train.py")
    [entry] = wait_for(slurm.announced_by_pools)
    assert entry.startswith(f"{second_network}_")
    assert trainer.wait() == 0 and "('image', 'yes', 1024, True)" in trainer.output()
    slurm.assert_nothing_left()


@pytest.mark.parametrize("script", ["trainer.sbatch", "hetjob.sbatch"])
def test_the_scripts_shed_the_cpu_binding_of_the_shell_that_submits_them(sandbox, slurm, script):
    sandbox.env |= {"SLURM_CPU_BIND": "quiet,mask_cpu:0xFF000000", "RPCLOADER_PYTHON": "true"}
    job = slurm.submit(script, "true")
    assert slurm.wait_for_end(job) == ("COMPLETED", 0)
    assert "CPU binding outside" not in slurm.output(job)


def test_tasks_that_srun_has_bound_keep_all_of_their_cpus(sandbox, slurm):
    code = "from rpcloader.torch_compat.ranks import local_ranks; print(local_ranks())"
    job = slurm.sbatch(
        *("--partition=cpu", "--nodes=1", "--ntasks-per-node=2"),
        f"--wrap=srun --cpu-bind=cores python -c '{code}'",
    )
    assert slurm.wait_for_end(job) == ("COMPLETED", 0)
    assert slurm.output(job).split() == ["1", "1"]
