"""launch/trainer.sbatch and launch/pool.sbatch on a real SLURM."""

import pytest

pytestmark = pytest.mark.cluster


def submit_pool(slurm, trainer, idle_exit_s):
    """Returns its two tasks. --exclusive puts them on different hosts."""
    options = [f"--dependency=after:{trainer}", "--exclusive"]
    pool = slurm.submit("pool.sbatch", trainer, f"--idle-exit={idle_exit_s}", options=options)
    return [f"{pool}_1", f"{pool}_2"]


def test_a_cancelled_task_changes_nothing_and_the_other_ends_when_idle(slurm, training):
    trainer = slurm.submit("trainer.sbatch", *training.command)
    training.wait_for(lambda: training.events("start"))
    cancelled, kept = submit_pool(slurm, trainer, idle_exit_s=5)
    training.wait_for_batches_from("cpu1", "cpu2")
    slurm("scancel", "--signal=USR1", "--full", kept)
    training.hold()
    slurm("scancel", cancelled)
    assert slurm.wait_for_end(cancelled)[0] == "CANCELLED"
    assert slurm.announced() == [slurm.field(kept, "BatchHost")]
    training.release()
    training.finish()
    assert slurm.wait_for_end(trainer) == ("COMPLETED", 0)
    training.assert_undisturbed()
    assert slurm.wait_for_end(kept) == ("COMPLETED", 0)
    assert "stopping: no trainer for 5 s" in slurm.output(kept)
    slurm.assert_nothing_left()


def test_the_trainer_waits_out_the_queue_and_pre_emption(slurm, training):
    rival = slurm.take_cpu_nodes()
    trainer = slurm.submit("trainer.sbatch", *training.command)
    tasks = submit_pool(slurm, trainer, idle_exit_s=5)
    [start] = training.wait_for(lambda: training.events("start"))
    assert start["connect_timeout"] == "inf"
    assert slurm.field(tasks[0], "JobState") == "PENDING"
    assert not training.stream()
    slurm("scancel", rival)
    training.wait_for_batches_from("cpu1", "cpu2")

    training.hold()
    rival = slurm.take_cpu_nodes()
    training.wait_for(lambda: len(training.logged("lost ")) == 2)
    training.release()
    assert slurm.announced() == []
    slurm("scancel", rival)
    for task in tasks:
        slurm.wait_for_restart(task)
    training.wait_for_batches_from("cpu1", "cpu2")
    training.finish()
    assert slurm.wait_for_end(trainer) == ("COMPLETED", 0)
    assert len(training.events("start")) == 1
    training.assert_undisturbed()
    slurm.assert_nothing_left()


def test_the_pool_outlives_a_requeue_of_the_trainer(slurm, training):
    trainer = slurm.submit("trainer.sbatch", *training.command)
    tasks = submit_pool(slurm, trainer, idle_exit_s=600)
    training.wait_for_batches_from("cpu1", "cpu2")
    slurm("scontrol", "requeue", trainer)
    slurm.wait_for_restart(trainer)
    training.wait_for(lambda: len(training.events("start")) == 2)
    training.wait_for_batches_from("cpu1", "cpu2")
    assert [slurm.field(task, "Restarts") for task in tasks] == ["0", "0"]
    slurm("scancel", trainer, *tasks)
    slurm.assert_nothing_left()


def test_a_task_that_starts_after_the_trainer_has_ended_exits_at_once(slurm):
    trainer = slurm.submit("trainer.sbatch", "true")
    slurm.wait_for_end(trainer)
    for task in submit_pool(slurm, trainer, idle_exit_s=600):
        assert slurm.wait_for_end(task) == ("COMPLETED", 0)
        assert "no trainer to serve" in slurm.output(task)
    slurm.assert_nothing_left()


def test_the_users_own_squeue_settings_do_not_hide_the_trainer(sandbox, slurm):
    trainer = slurm.submit("trainer.sbatch", "sleep", "100")
    sandbox.env["SQUEUE_PARTITION"] = "cpu"
    tasks = submit_pool(slurm, trainer, idle_exit_s=0.1)
    del sandbox.env["SQUEUE_PARTITION"]
    for task in tasks:
        slurm.wait_for_end(task)
        assert "rpcloader listening on" in slurm.output(task)


def test_a_pool_without_a_job_id_is_explained(slurm):
    task = slurm.submit("pool.sbatch") + "_1"
    assert slurm.wait_for_end(task) == ("FAILED", 2)
    assert "Give the trainer's job id" in slurm.output(task)
