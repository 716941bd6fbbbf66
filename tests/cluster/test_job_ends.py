"""How the two scripts that run a trainer end. A few lines stand in for the trainer."""

import pytest

from tests.cluster.sandbox import wait_for

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.parametrize("script", ["hetjob.sbatch", "trainer.sbatch"]),
]


def trainer_that_handles(name, action):
    """Waits with no child. SLURM may signal a child first, which would end a shell's `wait`."""
    lines = [
        "import os, signal, sys, time",
        f"signal.pthread_sigmask(signal.SIG_BLOCK, [signal.{name}])",
        "print('ready', flush=True)",
        f"signal.sigwait([signal.{name}])",
        action,
    ]
    return "python", "-c", "\n".join(lines)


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
    job = slurm.submit(script, *trainer_that_handles("SIGUSR1", "sys.exit(3)"))
    wait_for(lambda: "ready" in slurm.output(job))
    slurm("scancel", "--signal=USR1", "--batch", job)
    assert slurm.wait_for_end(job) == ("FAILED", 3)


def test_a_cancelled_trainer_has_time_for_a_checkpoint(slurm, script, tmp_path):
    # The sandbox has no cgroups to end a step with its script, so look for the script's folder.
    script_still_runs = "os.path.isdir(os.environ['RPCLOADER_WORKERS'][1:])"
    save = f"time.sleep(1); open('saved', 'w').write(str({script_still_runs}))"
    job = slurm.submit(script, *trainer_that_handles("SIGTERM", save))
    wait_for(lambda: "ready" in slurm.output(job))
    slurm("scancel", job)
    assert slurm.wait_for_end(job)[0] == "CANCELLED"
    slurm.assert_nothing_left()
    assert (tmp_path / "saved").read_text() == "True"


def test_a_missing_command_is_explained(slurm, script):
    job = slurm.submit(script)
    assert slurm.wait_for_end(job) == ("FAILED", 2)
    assert "Give the training command" in slurm.output(job)
