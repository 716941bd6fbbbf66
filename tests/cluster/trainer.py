"""The training script of the cluster tests, steered by files in its folder.

It trains whole epochs until `finish` exists, and pauses mid-epoch while `hold` exists. It appends
what it sees to `events`, and resumes from `checkpoint`. Each step takes the seconds in `step`.
"""

import argparse
import hashlib
import itertools
import json
import logging
import os
import signal
import socket
import time
import warnings
from pathlib import Path

import torch

from rpcloader import RayPool, RemoteDataLoader, SlurmPool, SshPool, WorkerPool

BATCHES = 40
CHECKPOINT_AT = 5
HOLD_AT = 10
# Short, so that most of an epoch is still to be loaded after a fault.
LOOKAHEAD = 8
_BATCH_SIZE = 4


class Noise(torch.utils.data.Dataset):
    """Random, so that equal streams prove equal seeding, and large enough for the data port."""

    def __init__(self, delay_s, spins):
        self.delay_s, self.spins = delay_s, spins

    def __len__(self):
        return BATCHES * _BATCH_SIZE

    def __getitem__(self, index):
        # On the CPU, but by the clock, so that more nodes help although they share their cores.
        until = time.monotonic() + self.delay_s
        while self.spins and time.monotonic() < until:
            pass
        time.sleep(max(0.0, until - time.monotonic()))
        return index, torch.rand(3, 64, 64)


def collate_and_sign(samples):
    """Batches then differ between hosts on purpose, so the pools need `verify=False`."""
    return *torch.utils.data.default_collate(samples), socket.gethostname()


# A whole program that knows nothing of rpcloader. A field that differs between hosts is refused,
# unless it differs between processes too.
UNCHANGED = """
import os, socket, torch
sign = lambda _: f"{socket.gethostname()} {os.getpid()}"
print("made on", *torch.utils.data.DataLoader([0], num_workers=1, collate_fn=sign))
"""


def make_loader(workers, delay_s, spins=False):
    return RemoteDataLoader(
        Noise(delay_s, spins),
        _BATCH_SIZE,
        shuffle=True,
        generator=torch.Generator().manual_seed(0),
        collate_fn=collate_and_sign,
        workers=workers,
        lookahead=LOOKAHEAD,
    )


def describe(batch):
    indices, images, _ = batch
    return [indices.tolist(), hashlib.sha256(images.numpy().tobytes()).hexdigest()[:16]]


def train(folder, loader, report):
    first_epoch = position = 0
    if (folder / "checkpoint").exists():
        first_epoch, position, state = torch.load(folder / "checkpoint", weights_only=True)
        loader.load_state_dict(state)
    for epoch in itertools.count(first_epoch):
        for batch in loader:
            report("batch", content=describe(batch), host=batch[2])
            position += 1
            if (folder / "step").exists():
                time.sleep(float((folder / "step").read_text() or 0))
            if position == CHECKPOINT_AT:
                torch.save((epoch, position, loader.state_dict()), folder / "checkpoint")
            if position == HOLD_AT and (folder / "hold").exists():
                report("held")
                while (folder / "hold").exists():
                    time.sleep(0.02)
        position = 0
        if (folder / "finish").exists():
            return


def make_pool(arguments):
    options = {"max_nodes": arguments.max_nodes, "workers": arguments.beside, "verify": False}
    if arguments.slurm:
        return SlurmPool(arguments.slurm, **options)
    if arguments.ssh:
        return SshPool(
            arguments.ssh, workers=arguments.beside, launcher_flags="--workers 1", verify=False
        )
    if arguments.ray_cpus:
        return RayPool(cpus=arguments.ray_cpus, **options)
    return WorkerPool(node_timeout=arguments.node_timeout, verify=False)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--node-timeout", type=float, default=15)
    parser.add_argument("--slurm")
    parser.add_argument("--ssh")
    parser.add_argument("--ray-cpus", type=int)
    parser.add_argument("--max-nodes", type=int)
    parser.add_argument("--beside")
    parser.add_argument("--spin", action="store_true")
    arguments = parser.parse_args()
    events = os.open(arguments.folder / "events", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def report(kind, **details):
        os.write(events, json.dumps({"kind": kind, **details}).encode() + b"\n")

    class ReportLogs(logging.Handler):
        def emit(self, record):
            report("log", text=record.getMessage())

    logging.getLogger("rpcloader").addHandler(ReportLogs())
    logging.getLogger("rpcloader").setLevel(logging.INFO)
    # Python's own filter would hide a repeated warning.
    warnings.simplefilter("always")
    warnings.showwarning = lambda message, *_: report("warning", text=str(message))
    signal.signal(signal.SIGUSR1, lambda *_: report("usr1"))
    report(
        "start",
        host=socket.gethostname(),
        pid=os.getpid(),
        connect_timeout=os.environ.get("RPCLOADER_CONNECT_TIMEOUT"),
    )
    pool = make_pool(arguments)
    try:
        with make_loader(pool, delay_s=0.01, spins=arguments.spin) as loader:
            train(arguments.folder, loader, report)
    except Exception as error:
        report("error", text=repr(error))
        raise


if __name__ == "__main__":
    main()
