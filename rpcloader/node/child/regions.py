"""A worker's side of shared memory: batches are collated where the supervisor sends them from."""

import mmap
import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rpcloader.net.messages import INLINE_BYTES
from rpcloader.node.shared.posix import anonymous_file, resize_anonymous_file
from rpcloader.payload.buffers.allocators import Bytes
from rpcloader.payload.buffers.tensors import is_ordinary
from rpcloader.torch_compat import torch_internals
from rpcloader.usercode.loading.dataset_host import DatasetHost

ALIGNMENT = 64


class WritableRegion:
    """A file that grows as needed and is filled from its start for each result."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.fd = anonymous_file()
        self.is_new = True
        self.size = 0
        self.used = 0
        self._memory: mmap.mmap | None = None
        # Each array that take() has handed out has a weak reference, an address, a size and an
        # offset.
        self._taken: list[tuple[weakref.ref[Bytes], int, int, int]] = []

    def reset(self) -> None:
        self.used = 0
        self._taken.clear()

    def reserve(self, size: int, alignment: int = 1) -> int:
        offset = -(-self.used // alignment) * alignment
        if offset + size > self.size:
            new_size = -(-(offset + size) // mmap.PAGESIZE) * mmap.PAGESIZE
            resize_anonymous_file(self.fd, new_size)
            # Arrays on the old mapping stay valid, as both mappings show the same pages.
            self.size, self._memory = new_size, None
        self.used = offset + size
        return offset

    def view(self, offset: int, size: int) -> Bytes:
        if self._memory is None:
            self._memory = mmap.mmap(self.fd, self.size)
        return np.frombuffer(self._memory, np.uint8, size, offset)

    def take(self, size: int) -> Bytes:
        offset = self.reserve(size, ALIGNMENT)
        taken = self.view(offset, size)
        self._taken.append((weakref.ref(taken), _address(taken), size, offset))
        return taken

    def offset_of(self, data: Bytes) -> int | None:
        """Returns the offset of `data` in this region, or None if it lies elsewhere."""
        if self._taken:
            address = _address(data)
            for alive, start, size, offset in self._taken:
                if start <= address <= start + size - len(data) and alive() is not None:
                    return offset + address - start
        return None

    def still_in_use(self) -> bool:
        return any(alive() is not None for alive, *_ in self._taken)

    def close(self) -> None:
        os.close(self.fd)
        self._memory = None


def _address(data: Bytes) -> int:
    return int(data.__array_interface__["data"][0])


class WorkerRegions:
    """A worker's regions. It writes only to `current`, which the supervisor has lent it."""

    def __init__(self, host: DatasetHost, max_message_bytes: int) -> None:
        self.current: WritableRegion | None = None
        self._host = host
        self._user_keeps_batches = False
        self._limit = max_message_bytes
        self._regions: dict[int, WritableRegion] = {}
        self._last_number = 0
        torch_internals.replace_tensor_collation(self._stack)

    def begin(self, free_region: int) -> None:
        self.current = self._regions.get(free_region)
        if self.current:
            self.current.reset()

    def ensure(self) -> WritableRegion:
        if self.current is None:
            self._last_number += 1
            self.current = self._regions[self._last_number] = WritableRegion(self._last_number)
        return self.current

    def finish(self) -> WritableRegion | None:
        """Returns the region to hand over. Call this only after dropping the result."""
        region = self.current
        if region is None or not region.still_in_use():
            return region
        # The user's code has kept a collated tensor, perhaps to mix it into the next batch. It may
        # write to that memory and we must not, so the result goes in a copy of the region.
        self._user_keeps_batches = True
        self.current = None
        copy = self.ensure()
        copy.view(copy.reserve(region.used), region.used)[:] = region.view(0, region.used)
        self.drop(region.number)
        return copy

    def drop(self, number: int) -> None:
        self._regions.pop(number).close()

    def _stack(self, batch: Sequence[torch.Tensor], **_: Any) -> torch.Tensor:
        first = batch[0]
        if first.is_nested or first.layout is not torch.strided:
            return torch_internals.stock_tensor_collation(batch)
        size = first.nbytes * len(batch)
        if (
            size <= INLINE_BYTES
            or size > self._limit
            or self._host.collating != threading.get_ident()
            or self._user_keeps_batches
            or not all(is_ordinary(t) and t.dtype is first.dtype for t in batch)
        ):
            return torch.stack(tuple(batch))
        flat = torch.from_numpy(self.ensure().take(size)).view(first.dtype)
        return torch.stack(tuple(batch), out=flat.view(len(batch), *first.shape))
