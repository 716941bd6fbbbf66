"""How the two scripts that run a trainer end. A shell stands in for the trainer."""

import pytest

from tests.cluster.sandbox import wait_for

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.parametrize("script", ["hetjob.sbatch", "trainer.sbatch"]),
]


def test_a_trainer_that_fails_at_once_gives_the_job_its_exit_code(slurm, script):
    job = slurm.submit(script, "sh", "-c", "exit 7")
    assert slurm.wait_for_end(job) == ("FAILED", 7)
    slurm.assert_nothing_left()


def test_a_folder_that_cannot_be_removed_does_not_fail_the_job(sandbox, slurm, script, tmp_path):
    # As when a launcher announces itself again while rm is at work.
    (tmp_path / "rm").write_text("#!/bin/sh\necho 'Directory not empty' >&2; exit 1\n")
    (tmp_path / "rm").chmod(0o755)
    sandbox.env["PATH"] = f"{tmp_path}:{sandbox.env['PATH']}"
    job = slurm.submit(script, "true")
    assert slurm.wait_for_end(job) == ("COMPLETED", 0)
    assert "Directory not empty" in slurm.output(job)


def test_usr1_to_the_batch_shell_is_passed_on_and_keeps_the_exit_code(slurm, script):
    job = slurm.submit(script, "sh", "-c", "trap 'exit 3' USR1; echo ready; sleep 100 & wait")
    wait_for(lambda: "ready" in slurm.output(job))
    slurm("scancel", "--signal=USR1", "--batch", job)
    assert slurm.wait_for_end(job) == ("FAILED", 3)


def test_a_cancelled_trainer_has_time_for_a_checkpoint(slurm, script, tmp_path):
    on_term = "trap '' TERM; sleep 1; touch saved; exit"
    job = slurm.submit(script, "sh", "-c", f'trap "{on_term}" TERM; echo ready; sleep 100 & wait')
    wait_for(lambda: "ready" in slurm.output(job))
    slurm("scancel", job)
    assert slurm.wait_for_end(job)[0] == "CANCELLED"
    slurm.assert_nothing_left()
    assert (tmp_path / "saved").exists()


def test_a_missing_command_is_explained(slurm, script):
    job = slurm.submit(script)
    assert slurm.wait_for_end(job) == ("FAILED", 2)
    assert "Give the training command" in slurm.output(job)
