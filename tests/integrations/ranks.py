"""Runs one of programs/ as the ranks of a job, on loopback.

A framework takes seconds to import and keeps global state, so each gets its own processes and goes
through all its scenarios in them. The tests then assert on what each rank recorded.
"""

import os
import pickle
import subprocess
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist

from rpcloader import RpcLoaderWarning
from tests.integrations.samples import Witness
from tests.integrations.trace import Trace
from tests.nodes import ROOT, wait_until

TIMEOUT_S = 400


def run_ranks(program, world_size, nodes, folder):
    """Returns, for each name that the program recorded, the ranks' values."""
    command = [sys.executable, "-m", f"tests.integrations.programs.{program}", str(folder), *nodes]
    logs = [folder / f"rank{rank}.log" for rank in range(world_size)]
    processes = []
    try:
        for rank, path in enumerate(logs):
            with path.open("w") as log:
                environment = _environment(rank, world_size)
                processes.append(
                    subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)
                )
        wait_until(lambda: _is_over([process.poll() for process in processes]), TIMEOUT_S)
    finally:
        for process in processes:
            process.kill()
        if any([process.wait() for process in processes]):  # noqa: C419
            raise AssertionError("\n".join(path.read_text()[-6000:] for path in logs))
    records = [pickle.loads(path.with_suffix(".pickle").read_bytes()) for path in logs]
    return {name: [record[name] for record in records] for name in records[0]}


def _is_over(codes):
    return None not in codes or any(codes)


def _environment(rank, world_size):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    if world_size > 1:
        environment |= {
            "RANK": str(rank),
            "LOCAL_RANK": str(rank),
            "WORLD_SIZE": str(world_size),
            "LOCAL_WORLD_SIZE": str(world_size),
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            # The frameworks want these set. The ranks meet through a file.
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": "0",
            # One rank uses a GPU, if there is one. Several would need one each.
            "CUDA_VISIBLE_DEVICES": "",
        }
    return environment


@dataclass
class Job:
    """A rank's view of its job."""

    folder: Path
    nodes: list
    rank: int
    world_size: int

    def trace(self, loads=True):
        return Trace(Witness(self.folder), loads)


def main(*scenarios):
    """Each scenario takes the Job, and yields (name, value) pairs to record."""
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    job = Job(Path(sys.argv[1]), sys.argv[2:], rank, world_size)
    warnings.simplefilter("error", RpcLoaderWarning)
    if world_size > 1:
        store = (job.folder / "store").as_uri()
        dist.init_process_group("gloo", init_method=store, rank=rank, world_size=world_size)
    record = {name: value for scenario in scenarios for name, value in scenario(job)}
    (job.folder / f"rank{rank}.pickle").write_bytes(pickle.dumps(record))
    if world_size > 1:
        dist.barrier()
        dist.destroy_process_group()
