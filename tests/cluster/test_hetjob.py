"""launch/hetjob.sbatch on a real SLURM."""

import re

import pytest

from tests.cluster.sandbox import wait_for
from tests.cluster.trainer import BATCHES, CHECKPOINT_AT, HOLD_AT, UNCHANGED

pytestmark = pytest.mark.cluster


@pytest.fixture
def job(slurm, training):
    """In training, with batches from both data nodes."""
    job = slurm.submit("hetjob.sbatch", *training.command)
    training.wait_for_batches_from("cpu1", "cpu2")
    return job


def test_trains_to_the_end_on_both_nodes_and_leaves_nothing(slurm, training, job):
    assert slurm.announced() == ["cpu1", "cpu2"]
    [folder] = slurm.announce_root.iterdir()
    assert slurm("rpcloader", "status", f"@{folder}").count("/1.0 GiB") == 2  # The job's --mem.
    training.finish()
    assert slurm.wait_for_end(job) == ("COMPLETED", 0)
    assert [event["host"] for event in training.events("start")] == ["gpu1"]
    training.assert_undisturbed()
    assert not training.events("warning")
    assert slurm.output(job).count(", 1 workers,") == 2  # As many as the job has CPUs there.
    assert slurm.output(job).count("stopping: SIGTERM") == 2
    slurm.assert_nothing_left()


def test_it_may_inherit_a_memory_request_of_the_other_kind(slurm, training):
    # As a job does that is submitted from inside another.
    options = ["--export=ALL,SLURM_MEM_PER_CPU=100"]
    training.finish()
    job = slurm.submit("hetjob.sbatch", *training.command, options=options)
    assert slurm.wait_for_end(job) == ("COMPLETED", 0)


def test_it_serves_an_unchanged_program_through_rpcloader_run(slurm):
    job = slurm.submit("hetjob.sbatch", "rpcloader", "run", "--", "python", "-c", UNCHANGED)
    assert slurm.wait_for_end(job) == ("COMPLETED", 0)
    assert re.search(r"made on cpu\d", slurm.output(job)) and "1 samples at" in slurm.output(job)


def test_usr1_reaches_the_trainer_and_spares_the_launchers(sandbox, slurm, training, job):
    def processes():
        """The launcher, fork server, template and first worker. A node may add more workers."""
        return [sorted(sandbox.pids(host, "rpcloader"))[:4] for host in ("cpu1", "cpu2")]

    training.hold()
    launchers_and_workers = processes()
    for flags in ([], ["--batch"], ["--full"]):
        before = len(training.events("usr1"))
        slurm("scancel", "--signal=USR1", *flags, job)
        training.wait_for(lambda before=before: len(training.events("usr1")) > before)
    assert processes() == launchers_and_workers  # Now, because workers end with their epoch.
    training.release()
    training.wait_for_batches_from("cpu1", "cpu2")
    assert [pids[:3] for pids in processes()] == [pids[:3] for pids in launchers_and_workers]
    training.finish()
    assert slurm.wait_for_end(job) == ("COMPLETED", 0)
    training.assert_undisturbed()


def test_a_requeued_job_resumes_with_exactly_the_remaining_batches(slurm, training, job):
    training.hold()
    delivered = len(training.stream())
    saved = delivered - HOLD_AT + CHECKPOINT_AT
    slurm("scontrol", "requeue", job)
    slurm.wait_for_state(job, "PENDING")
    training.release()
    training.finish()
    slurm.wait_for_restart(job)
    assert slurm.wait_for_end(job) == ("COMPLETED", 0)
    expected = training.undisturbed(epochs=saved // BATCHES + 1)
    assert training.stream() == expected[:delivered] + expected[saved:]
    assert slurm.output(job).count("rpcloader listening on") == 4
    slurm.assert_nothing_left()


def test_training_outlives_a_killed_launcher(sandbox, slurm, training, job):
    training.hold()
    sandbox.run("cpu2", "kill", "-KILL", *sandbox.launchers("cpu2"))
    training.wait_for(lambda: training.logged("lost cpu2"))
    training.release()
    training.finish()
    assert slurm.wait_for_end(job) == ("COMPLETED", 0)
    training.assert_undisturbed()
    slurm.assert_nothing_left()


def test_a_lost_data_node_requeues_the_job_with_a_fresh_folder(slurm):
    job = slurm.submit("hetjob.sbatch", "sh", "-c", 'echo "$RPCLOADER_WORKERS"; sleep 100')
    wait_for(lambda: slurm.announced() == ["cpu1", "cpu2"])
    # The sandbox returns a node to service as soon as it answers.
    slurm("scontrol", "update", "nodename=cpu2", "state=down", "reason=test")
    slurm.wait_for_restart(job)
    wait_for(lambda: f"-{job}.1\n" in slurm.output(job))
    wait_for(lambda: slurm.announced() == ["cpu1", "cpu2"])
    assert [folder.name for folder in slurm.announce_root.iterdir()] == [f"sandbox-{job}.1"]
