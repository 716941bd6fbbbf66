"""Checksums that tell whether an object has changed, or whether two processes made the same one.

An object is known by the checksum of its pickle. One that is too large for that is known by a
sample of its parts, which holds only within one process. Both guard against accidents alone.
"""

import math
import zlib
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np
import torch

from rpcloader.introspection.object_graph import is_a, nearest_parts
from rpcloader.payload.buffers.tensors import is_ordinary
from rpcloader.payload.pickling import Payload, pack_result

_SAMPLED_ITEMS = 256
_CONTAINERS = (list, dict, set, deque)


def checksum_of(payload: Payload) -> int:
    checksum = zlib.crc32(payload.head_without_tokens())
    for buffer in payload.buffers:
        checksum = zlib.crc32(buffer.data.data, checksum)
    return checksum


def checksum_if_possible(
    value: object,
    limit_bytes: float = math.inf,
    pack: Callable[[object, float], Payload] = pack_result,
) -> int | None:
    """Returns None for a value that can't be pickled within the limit."""
    try:
        return checksum_of(pack(value, limit_bytes))
    except Exception:  # Pickling runs the user's code, which may raise anything.
        return None


def checksum_of_sample(value: object, containers_only: bool = False) -> int:
    """Returns a checksum that is quick to make at any size, and differs after most changes."""
    parts = (part for _, part in nearest_parts(value))
    return hash(tuple(_sample(p) for p in parts if type(p) in _CONTAINERS or not containers_only))


def _sample(part: Any) -> object:
    if type(part) in _CONTAINERS:
        spread = part[:: 1 + len(part) // _SAMPLED_ITEMS] if type(part) is list else ()
        return len(part), *map(id, islice(part, _SAMPLED_ITEMS)), *map(id, spread)
    if is_a(part, np.ndarray) and part.size:
        return part.flat[:: 1 + part.size // _SAMPLED_ITEMS].tobytes()
    if is_a(part, torch.Tensor) and is_ordinary(part) and part.numel():
        step = 1 + part.numel() // _SAMPLED_ITEMS
        return checksum_if_possible(part.take(torch.arange(0, part.numel(), step, device="cpu")))
    return id(part)


def extend_chain(chain: int, checksum: int) -> int:
    """Returns one number that stands for all of the checksums so far, in their order."""
    return zlib.crc32(checksum.to_bytes(4, "little"), chain)
