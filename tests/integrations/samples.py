"""Datasets that log where each sample is made. The nodes import this, so it has no framework."""

import importlib
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

SIZE = 96
BATCH = 4


class Witness:
    """A file that gets a line for each sample made, by whichever process."""

    def __init__(self, folder):
        self.path = Path(tempfile.mkdtemp(dir=folder)) / "made"
        self.path.touch()

    def note(self, index):
        place = os.environ.get("NODE_NAME", "fork" if get_worker_info() else "trainer")
        with self.path.open("a") as log:
            log.write(f"{int(index)} {place}\n")

    def sample(self, index):
        self.note(index)
        return {"index": int(index), "x": torch.rand(1)}

    def read(self):
        """The indices made so far, and the places.

        Those of the trainer's forks don't count, as a fork makes some samples to check the nodes.
        """
        lines = [line.split() for line in self.path.read_text().split("\n")[:-1]]
        lines = [(index, place) for index, place in lines if place != "fork"]
        return {int(index) for index, _ in lines}, {place for _, place in lines}


class Numbers(Dataset):
    def __init__(self, witness, imports=()):
        self.witness = witness
        for name in imports:
            importlib.import_module(name)  # Once, and not again for each loader's collator.

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return self.witness.sample(index)


class Stream(IterableDataset):
    """Each epoch starts one sample later."""

    def __init__(self, witness):
        self.witness, self.epoch = witness, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        info = get_worker_info()
        for position in range(info.id, SIZE, info.num_workers) if info else range(SIZE):
            yield self.witness.sample((position + self.epoch) % SIZE)


class SizedStream(Stream):
    def __len__(self):
        return SIZE


class Pictures(Numbers):
    transform = None

    def __getitem__(self, index):
        from PIL import Image

        self.witness.note(index)
        return self.transform(Image.new("RGB", (24, 24), (index, 0, 0))), index


def to_floats(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).float()


def note_row(witness, row):
    witness.note(row["index"])
    return row


def note_columns(witness, columns):
    for index in columns["index"]:
        witness.note(index)
    return columns


def note_record(witness, record):
    return note_row(witness, {"index": record["cls"]})
