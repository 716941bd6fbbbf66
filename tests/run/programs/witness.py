"""The only thing in these programs that knows of the test: it notes where samples are made."""

import os
import signal

from torch.utils.data import get_worker_info


def note(value=None):
    with open(os.path.join(os.environ["WITNESS_FOLDER"], "made on"), "a") as file:
        file.write(os.environ.get("NODE_NAME", "fork" if get_worker_info() else "trainer") + "\n")
    return value


def record(*values):
    rank = os.environ.get("LOCAL_RANK", "0")
    with open(os.path.join(os.environ["WITNESS_FOLDER"], f"rank {rank}"), "a") as file:
        print(*(value.tolist() for value in values), file=file)
    # The test's own second node, which it wants to lose once the program has its first batch.
    if rank == "0" and (doomed := os.environ.pop("WITNESS_KILLS", None)):
        os.kill(int(doomed), signal.SIGKILL)


class Rows:
    def __len__(self):
        return 16

    def __getitem__(self, index):
        import torch

        return {"x": torch.full((4,), float(note(index))), "labels": index % 2}


def with_note(transform):
    return lambda **sample: note(transform(**sample))
