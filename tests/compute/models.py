"""Modules and functions that the nodes have only if this file is sent to them."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 4))


class Pair(NamedTuple):
    left: torch.Tensor
    right: object


@dataclass
class Box:
    content: torch.Tensor


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.linear, self.spare = (
            nn.Embedding(5, 4),
            nn.Linear(4, 4),
            nn.Linear(4, 1),
        )

    def forward(self, batch, ignored, *, scale, box):
        hidden = self.linear(batch["pair"].left) + self.embedding(batch["ids"][0]) * box.content
        return {
            "pair": Pair(hidden * scale, [batch["pair"].right, None]),
            "box": Box(hidden.tanh()),
            "best": hidden.argmax(dim=1),
            "constant": hidden.detach(),
            "unused": self.spare(hidden),
        }


class Calling(nn.Module):
    """Its forward is `fn(self, ...)`."""

    def __init__(self, fn):
        super().__init__()
        self.fn, self.linear = fn, nn.Linear(4, 4)

    def forward(self, *args):
        return self.fn(self, *args)


class Versioned(nn.Module):
    """Converts checkpoints of its first version, as torch's norm layers do."""

    _version = 2

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1))

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[prefix + "scale"] = state[prefix + "scale"] * 100
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def gradients(module):
    return {name: weight.grad for name, weight in module.named_parameters()}


def pid(_=None):
    return os.getpid()


def hold(started, gate):
    """Adds this node's name to one file, and returns it once the other exists."""
    with open(started, "a") as file:
        file.write(os.environ["NODE_NAME"] + "\n")
    while not Path(gate).exists():
        time.sleep(0.01)
    return os.environ["NODE_NAME"]


def holders(started):
    return started.read_text().split() if started.exists() else []
