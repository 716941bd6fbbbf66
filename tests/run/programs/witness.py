"""The only thing in these programs that knows of the test: it notes where samples are made."""

import os

from torch.utils.data import get_worker_info


def note(value=None):
    with open(os.path.join(os.environ["WITNESS_FOLDER"], "made on"), "a") as file:
        file.write(os.environ.get("NODE_NAME", "fork" if get_worker_info() else "trainer") + "\n")
    return value


def record(*values):
    rank = os.environ.get("LOCAL_RANK", "0")
    with open(os.path.join(os.environ["WITNESS_FOLDER"], f"rank {rank}"), "a") as file:
        print(*(value.tolist() for value in values), file=file)


class Rows:
    def __len__(self):
        return 16

    def __getitem__(self, index):
        import torch

        return {"x": torch.full((4,), float(note(index))), "labels": index % 2}
