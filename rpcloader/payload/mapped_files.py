"""Sends a view of a large np.memmap as the file's path, since it may not even fit in memory."""

import mmap
import os
import re
import time
import weakref
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from rpcloader.errors import RpcLoaderError
from rpcloader.payload.buffers.tensors import Reduction

_MAX_COPIED_BYTES = 64 << 20
_CHECKED_BYTES = 64 << 10
_IMPORTED_AT = time.time()
# This process may have run for some time before it imported us.
_RECENT_S = 3600
_REMEDY = "Put the same file on every node, or send its contents with np.array(...)."

# The kernel forgets which pages were written once they are on the disk.
_written: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()


class _ByPath:
    """Stands for a whole mapping in a pickle, where all views of that mapping share it."""

    def __init__(self, whole: Any) -> None:
        self._whole = whole

    def __reduce__(self) -> Reduction:
        whole, path = self._whole, os.fspath(self._whole.filename)
        order = "C" if whole.flags.c_contiguous else "F"
        layout = whole.dtype, whole.mode, whole.offset, whole.shape, order
        # A write that has been flushed leaves no trace but the file's time, and may be anywhere.
        in_full = whole.mode == "r+" and os.path.getmtime(path) > _IMPORTED_AT - _RECENT_S
        return _map_file, (path, layout, _checksum(whole, in_full), in_full)


class MappedFiles:
    """Decides for one pickle, and once for each mapping, whether it travels as a path."""

    def __init__(self, small_views_too: bool) -> None:
        self._small_views_too = small_views_too
        self._by_id: dict[int, _ByPath | None] = {}

    def reduce(self, view: Any) -> Reduction | None:
        whole = view
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        if not isinstance(whole, np.memmap) or not isinstance(whole.base, mmap.mmap):
            return None
        if (whole if self._small_views_too else view).nbytes <= _MAX_COPIED_BYTES or not view.size:
            return None
        if id(whole) not in self._by_id:
            has_file = whole.filename and os.path.isfile(whole.filename)
            self._by_id[id(whole)] = _ByPath(whole) if has_file and not _is_changed(whole) else None
        if (by_path := self._by_id[id(whole)]) is None:
            return None
        layout = view.shape, view.dtype, view.ctypes.data - whole.ctypes.data, view.strides
        return _view_of, (by_path, *layout, type(view), view.flags.writeable)


def _is_changed(whole: Any) -> bool:
    """Whether this process has written to the mapping, so that a node's file may differ."""
    if whole.mode == "r":
        return False
    if whole.mode == "w+" or whole.base in _written or _has_dirty_pages(whole):
        _written.add(whole.base)
    return whole.base in _written


def _has_dirty_pages(whole: Any) -> bool:
    start = whole.ctypes.data
    fields = "Anonymous|Swap" if whole.mode == "c" else "Private_Dirty|Shared_Dirty"
    _, *mappings = re.split(r"(?m)^([0-9a-f]+)-([0-9a-f]+) ", _own_mappings())
    return any(
        int(first, 16) < start + whole.nbytes
        and start < int(last, 16)
        and re.search(rf"(?m)^({fields}): +[1-9]", details)
        for first, last, details in zip(*[iter(mappings)] * 3, strict=True)
    )


def _own_mappings() -> str:
    return Path("/proc/self/smaps").read_text(errors="replace")


def _checksum(whole: Any, in_full: bool) -> int:
    data = np.asarray(whole).ravel("K").view(np.uint8)
    if whole.mode == "r+":
        # Pages that we read through the user's mapping could later pass for written ones.
        data = np.memmap(whole.filename, np.uint8, "r", whole.offset, whole.nbytes)
    if in_full:
        return zlib.crc32(data.data)
    return zlib.crc32(data[:_CHECKED_BYTES].tobytes() + data[-_CHECKED_BYTES:].tobytes())


def _map_file(path: str, layout: Any, checksum: int, in_full: bool = False) -> object:
    dtype, mode, offset, shape, order = layout
    try:
        if os.path.getsize(path) < offset + np.prod(shape) * dtype.itemsize:
            raise ValueError("it is too short")  # NumPy would extend a writable file.
        if mode == "r+" and not os.access(path, os.W_OK):
            mode = "c"
        whole = np.memmap(path, dtype, mode, offset, shape, order)
    except (OSError, ValueError) as error:
        raise RpcLoaderError(f"the node can't map {path} ({error}). {_REMEDY}") from error
    if _checksum(whole, in_full) != checksum:
        raise RpcLoaderError(f"{path} on the node is not what the trainer has mapped. {_REMEDY}")
    return whole


def _view_of(
    whole: Any,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    offset: int,
    strides: tuple[int, ...],
    kind: type,
    writeable: bool,
) -> object:
    view: Any = np.ndarray.__new__(kind, shape, dtype, whole.ravel("K"), offset, strides)
    view.flags.writeable = writeable
    if kind is np.memmap:
        vars(view).update(vars(whole))  # These are the file's name and what flush() needs.
    return view
