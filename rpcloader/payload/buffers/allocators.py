"""Memory for tensors that arrive. Fresh pages cost more than the copy, so blocks are reused."""

import mmap
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
# An allocator takes a size in bytes, and returns a flat uint8 tensor on a storage of its own.
Allocator = Callable[[int], torch.Tensor]

_SMALLEST_RECYCLED_BYTES = 256 << 10
_MAX_SPARE_BLOCKS = 8


class _Exposed:
    """Shows a tensor's memory to NumPy. Unlike Tensor.numpy(), it works for any dtype.

    It also leaves the storage resizable, which Tensor.numpy() does not.
    """

    def __init__(self, tensor: torch.Tensor, size: int) -> None:
        self._owner = tensor
        self.__array_interface__: dict[str, Any] = {
            "data": (tensor.data_ptr(), False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }


def bytes_of(tensor: torch.Tensor, size: int | None = None) -> Bytes:
    """Returns the memory of a dense CPU tensor as bytes, without copying it."""
    size = tensor.nbytes if size is None else size
    return np.asarray(_Exposed(tensor, size)) if size else np.empty(0, np.uint8)


def allocate_plain(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


class Recycler:
    """An allocator that takes a block back once the last tensor or array on it is gone."""

    def __init__(self, spare_limit_bytes: int) -> None:
        self.spare_limit_bytes = spare_limit_bytes
        # Finalizers add to this on any thread, so only atomic operations may be used on it.
        self._spare: deque[mmap.mmap] = deque(maxlen=_MAX_SPARE_BLOCKS)

    def __call__(self, size: int) -> torch.Tensor:
        if size < _SMALLEST_RECYCLED_BYTES:
            return allocate_plain(size)
        block = self._reuse(size) or _new_block(size)
        # Only the storage refers to `lease`, and every view refers to the storage.
        lease = np.frombuffer(block, np.uint8, size)
        weakref.finalize(lease, self._take_back, block).atexit = False
        return torch.from_numpy(lease)

    def _reuse(self, size: int) -> mmap.mmap | None:
        for block in reversed(self._spare.copy()):
            if size <= len(block) <= size + size // 4:
                try:
                    self._spare.remove(block)
                except ValueError:
                    continue  # A newer block has pushed this one out in the meantime.
                return block
        return None

    def _take_back(self, block: mmap.mmap) -> None:
        if sum(map(len, self._spare.copy())) + len(block) <= self.spare_limit_bytes:
            self._spare.append(block)

    def limit(self, spare_bytes: int) -> None:
        self.spare_limit_bytes = spare_bytes
        if sum(map(len, self._spare.copy())) > spare_bytes:
            self._spare.clear()

    def clear(self) -> None:
        self._spare.clear()


def _new_block(size: int) -> mmap.mmap:
    # The mapping is private, so that reusing it doesn't overwrite a forked child's copy of a batch.
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if _HUGE_PAGES:
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _has_huge_pages() -> bool:
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return False
    with mmap.mmap(-1, mmap.PAGESIZE) as trial:
        try:
            trial.madvise(mmap.MADV_HUGEPAGE)
        except OSError:
            return False
    return True


_HUGE_PAGES = _has_huge_pages()
