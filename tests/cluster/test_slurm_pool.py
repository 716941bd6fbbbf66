"""SlurmPool and `rpcloader run --slurm` on a real SLURM."""

import re

import pytest

from tests.cluster.sandbox import manual_block, wait_for
from tests.nodes import ROOT
from tests.scripts import write_files

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(300)]

FLAGS = "-p cpu -c 1 --mem 1G"
MANAGER = "rpcloader.elastic.manager"


def start(sandbox, training, *more, flags=FLAGS, max_nodes=1):
    command = [*training.command, f"--slurm={flags}", f"--max-nodes={max_nodes}", *more]
    return sandbox.start("login", *command)


def assert_finishes(trainer, slurm, training):
    training.set_step(0)
    training.finish()
    assert trainer.wait() == 0
    assert not slurm.pool_jobs()  # Already, and not only some time after the trainer.
    training.assert_undisturbed()
    slurm.assert_nothing_left()


def test_it_grows_and_shrinks(sandbox, slurm, training):
    training.set_step(0.005)
    trainer = start(sandbox, training, "--spin", max_nodes=2)
    [line] = training.wait_for(lambda: training.logged("growing"))
    assert re.fullmatch(r"growing from 1 to 2 nodes: the trainer waits \d+% .* CPUs", line)
    training.wait_for(lambda: training.logged("staying at 2 nodes"))
    assert len(slurm.pool_jobs("all")) == len(slurm.pool_jobs("RUNNING")) == 2

    training.set_step(0.11)
    training.wait_for(lambda: training.logged("shrinking from 2 to 1 node: the work"), 120)
    wait_for(lambda: len(slurm.pool_jobs()) == 1)
    assert_finishes(trainer, slurm, training)


def test_it_outlives_a_time_limit_and_pre_emption(sandbox, slurm, training):
    training.set_step(0.05)
    trainer = start(sandbox, training, flags=f"{FLAGS} -t 1")
    [first] = wait_for(slurm.pool_jobs)
    training.wait_for(lambda: training.logged(f"asking for a successor to job {first}"), 90)
    training.wait_for(lambda: training.logged(f"releasing job {first}: others have taken over"))
    assert slurm.wait_for_end(first)[0] == "CANCELLED"
    assert not training.logged("waiting up to")[1:]  # It had a node ever since its first.

    [second] = slurm.pool_jobs()
    rival = slurm.take_cpu_nodes()
    training.wait_for(lambda: f"job {second} was pre-empted" in " ".join(training.texts("log")))
    slurm("scancel", rival)
    training.wait_for(lambda: len(training.logged("connected to")) == 3)
    assert_finishes(trainer, slurm, training)


def test_the_trainers_own_cores_serve_while_the_jobs_are_queued(sandbox, slurm, training):
    rival = slurm.take_cpu_nodes()
    training.set_step(0.05)
    trainer = start(sandbox, training, "--beside=local:1")
    training.wait_for(training.stream, 120)
    [launcher] = sandbox.launchers("login")
    assert sandbox.run("login", "ps", "-o", "ni=", "-p", launcher) == "19"
    [job] = slurm.pool_jobs("PENDING")
    lines = training.wait_for(lambda: training.logged(f"job {job} has been queued for"))
    assert slurm.field(job, "Reason").split("_")[0] in lines[0].partition("SLURM's reason is")[2]
    slurm("scancel", rival)
    training.wait_for(lambda: training.events("batch")[-1]["host"] != "login")
    assert_finishes(trainer, slurm, training)


# It needs no nodes, and so starts quickly.
HOLDS_A_POOL = """
    import sys, time, rpcloader
    pool = rpcloader.SlurmPool(sys.argv[1], max_nodes=2, min_nodes=2)
    pool.connections.acquire()
    print("submitted", flush=True)
    time.sleep(200)
"""


def hold_a_pool(sandbox, slurm):
    """With one job running and one queued, beside a job of the user's own."""
    write_files(sandbox.folder, {"hold.py": HOLDS_A_POOL})
    own = slurm.sbatch("--partition=cpu", "--exclusive", "--wrap=sleep 200")
    slurm.wait_for_state(own, "RUNNING")
    sandbox.start("login", "python", "hold.py", "-p cpu --exclusive").wait_for_output("submitted")
    wait_for(slurm.announced_by_pools)
    assert len(slurm.pool_jobs("PENDING")) == 1
    [trainer] = (pid for pid, line in sandbox.processes("login").items() if "hold.py" in line)
    return own, trainer


@pytest.mark.parametrize("signal", ["TERM", "KILL"])
def test_a_killed_trainers_jobs_are_cancelled_and_no_others(sandbox, slurm, signal):
    own, trainer = hold_a_pool(sandbox, slurm)
    sandbox.run("login", "kill", f"-{signal}", trainer)
    wait_for(lambda: len(slurm.pool_jobs("CANCELLED")) == 2)
    assert slurm.field(own, "JobState") == "RUNNING"
    slurm("scancel", own)
    slurm.assert_nothing_left()


def test_jobs_end_by_themselves_if_the_manager_is_killed_too(sandbox, slurm):
    _, trainer = hold_a_pool(sandbox, slurm)
    [running], [queued] = slurm.pool_jobs("RUNNING"), slurm.pool_jobs("PENDING")
    sandbox.run("login", "kill", "-KILL", trainer, *sandbox.pids("login", MANAGER))
    assert slurm.wait_for_end(running) == slurm.wait_for_end(queued) == ("COMPLETED", 0)
    [log] = slurm.announce_root.glob(f"*/*/{queued}.log")
    assert log.read_text() == "rpcloader: the trainer has ended, so there is nothing to serve\n"


def test_a_manager_that_is_killed_or_told_to_stop_comes_back_with_new_jobs(sandbox, slurm):
    own, trainer = hold_a_pool(sandbox, slurm)
    for signal in ("KILL", "TERM"):
        before = slurm.pool_jobs().keys()
        sandbox.run("login", "kill", f"-{signal}", *sandbox.pids("login", MANAGER))
        wait_for(lambda before=before: len(slurm.pool_jobs().keys() - before) == 2)
        assert slurm.pool_jobs().keys().isdisjoint(before)
    sandbox.run("login", "kill", "-INT", trainer)
    slurm("scancel", own)
    slurm.assert_nothing_left()


MISTAKES = """
    import rpcloader

    for flags in ("-p 'nowhere; touch made'", "-p cpu --export=ALL,PYTHONMALLOC=nonsense"):
        try:
            with rpcloader.SlurmPool(flags, max_nodes=2) as pool:
                list(rpcloader.RemoteDataLoader(range(4), workers=pool))
        except rpcloader.NodeUnavailableError as error:
            print(error, end="\\n\\n")
"""


def test_the_manuals_example(sandbox, slurm):
    code = manual_block("SlurmPool").replace("-c 16 --mem 32G", "-c 1 --mem 1G")
    code = "train_set = [(0.5, 1)] * 300\n" + code.replace("...", "print(len(labels))")
    assert sandbox.run("login", "python", "-c", code).split() == ["256", "44"]
    assert len(slurm.pool_jobs("CANCELLED")) == 1
    slurm.assert_nothing_left()


def test_errors_come_in_slurms_and_the_launchers_own_words(sandbox, slurm):
    write_files(sandbox.folder, {"train.py": MISTAKES})
    refusal, deaths = sandbox.run("login", "python", "train.py").split("\n\n")
    assert "sbatch: error: invalid partition specified: nowhere; touch made" in refusal
    assert not (sandbox.folder / "made").exists()
    assert deaths.startswith("3 launchers in a row failed to start, so no more are submitted")
    assert "PYTHONMALLOC: unknown allocator" in deaths and len(slurm.pool_jobs("all")) == 3
    slurm.assert_nothing_left()


def test_two_ranks_on_two_machines_of_one_job_share_a_pool(sandbox, slurm):
    program = ROOT / "tests/run/programs/with_torchrun.py"
    script = f"""\
        #!/bin/sh
        export WITNESS_FOLDER=$PWD
        export MASTER_ADDR=cpu1 MASTER_PORT=29500 WORLD_SIZE=2 GLOO_SOCKET_IFNAME=eth0
        srun rpcloader run --slurm '-p gpu -c 1 --mem-per-cpu 1G --export=ALL,NODE_NAME=pool' \\
            --max-nodes 1 -- sh -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_PROCID python {program}'
    """
    write_files(sandbox.folder, {"job.sh": script})
    job = slurm.sbatch("--partition=cpu", "--nodes=2", "--ntasks=2", "--mem=1G", "job.sh")
    assert slurm.wait_for_end(job) == ("COMPLETED", 0)
    assert len(slurm.pool_jobs("all")) == 1 and not slurm.pool_jobs()
    # Each rank also loads a few samples in a fork of its own, to check the node.
    assert (sandbox.folder / "made on").read_text().split().count("pool") >= 16
    assert all(len((sandbox.folder / f"rank {n}").read_text().splitlines()) == 8 for n in (0, 1))
    assert slurm.output(job).count("rpcloader: asking for 1 node to start with") == 1
    slurm.assert_nothing_left()


FORKS_AND_PICKLES = """
    import os, pickle, socket, sys, time, torch, rpcloader

    dataset = rpcloader.RemoteDataset(None, range, 4)
    loader = pickle.loads(pickle.dumps(rpcloader.RemoteDataLoader(dataset, 4)))
    if os.fork() == 0:
        print("child", *loader, flush=True)
        sys.exit()  # With all of its exit handlers.
    os.wait()
    print("torch's workers", *torch.utils.data.DataLoader(dataset, 4, num_workers=1))
    sign = lambda _: f"{socket.gethostname()} {os.getpid()}"
    print("made on", *rpcloader.RemoteDataLoader([0], collate_fn=sign))
    print("done", flush=True)
    time.sleep(200)
"""


def test_copies_and_forks_add_no_job_and_scancel_of_the_trainer_ends_the_pool(sandbox, slurm):
    write_files(sandbox.folder, {"train.py": FORKS_AND_PICKLES})
    command = f"rpcloader run --slurm '{FLAGS}' --max-nodes 1 -- python train.py"
    job = slurm.sbatch("--partition=gpu", f"--wrap={command}")
    wait_for(lambda: "done" in slurm.output(job) or slurm.field(job, "JobState") == "FAILED")
    assert slurm.output(job).count("tensor([0, 1, 2, 3])") == 2 and "made on cpu" in slurm.output(
        job
    )
    assert len(slurm.pool_jobs("all")) == len(slurm.pool_jobs("RUNNING")) == 1
    slurm("scancel", job)
    wait_for(lambda: slurm.pool_jobs("CANCELLED"))
    slurm.assert_nothing_left()
