"""Notices when a loader that should be on the nodes starts torch's local workers."""

import functools
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from rpcloader.errors import warn_user
from rpcloader.torch_compat import torch_internals
from rpcloader.torch_compat.lengths import map_style_length
from rpcloader.trainer.remote_loader.loader import RemoteDataLoader

BYPASSES = "its class makes its own iterator, without DataLoader._get_iterator"
# The last listener hears of each plain DataLoader that starts an iterator of torch's.
listeners: list[Callable[[DataLoader[Any]], None]] = []


def name_of(loader: DataLoader[Any]) -> str:
    length = map_style_length(loader.dataset)
    size = "" if length is None else f" of {length:,}"
    return f"{type(loader).__name__}({type(loader.dataset).__name__}{size})"


def warn(loader: DataLoader[Any], cause: str) -> None:
    warn_user(f"{name_of(loader)} stays on torch's workers, on this machine: {cause}")


@functools.cache
def watch() -> None:
    torch_internals.watch_torch_iterators(_notice)


def _notice(loader: DataLoader[Any]) -> None:
    if isinstance(loader, RemoteDataLoader):
        warn(loader, BYPASSES)
    elif listeners:
        listeners[-1](loader)
