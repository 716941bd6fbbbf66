"""Sends a result's small buffers as one.

Each buffer that travels alone is listed in a message, and gets memory of its own to be received
into. For a batch of thousands of small arrays, that would cost far more than copying their bytes.
"""

import itertools
from collections.abc import Sequence

import msgspec
import numpy as np
import torch

from rpcloader.payload.buffers.allocators import bytes_of
from rpcloader.payload.buffers.tensors import Buffer, Storage

# No pickle starts with this byte.
PREFIX = b"J"
_MAX_SMALL_BYTES = 16 << 10
# A few small buffers are left alone, so that they can still be received into pinned memory.
_FEWEST_JOINED = 32

# The result's own head, the size of each small buffer, and the position of each large one.
_decode = msgspec.msgpack.Decoder(tuple[bytes, list[int], list[int]]).decode


def _is_small(buffer: Buffer) -> bool:
    return len(buffer.data) <= _MAX_SMALL_BYTES and buffer.palette is None


def join(head: bytes, buffers: list[Buffer]) -> tuple[bytes, list[Buffer]]:
    """Returns a head and buffers from which `split` gets these back, or else these themselves."""
    small = [buffer.data for buffer in buffers if _is_small(buffer)]
    if len(small) < _FEWEST_JOINED:
        return head, buffers
    large = [at for at, buffer in enumerate(buffers) if not _is_small(buffer)]
    head = PREFIX + msgspec.msgpack.encode((head, list(map(len, small)), large))
    return head, [Buffer(np.concatenate(small), is_array=True), *(buffers[at] for at in large)]


def split(head: bytes | bytearray, buffers: Sequence[Storage]) -> tuple[bytes, list[Storage]]:
    """Copies each small buffer out, so that an array that the user keeps holds only its bytes."""
    own_head, sizes, positions = _decode(memoryview(head)[len(PREFIX) :])
    joined, *large = buffers
    data = bytearray(bytes_of(joined).data) if isinstance(joined, torch.Tensor) else joined
    spans = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    restored: list[Storage] = [data[start:end] for start, end in spans]
    for position, buffer in zip(positions, large, strict=True):
        restored.insert(position, buffer)
    return own_head, restored
