"""The two halves of a key: a function's fingerprint, and that of a call's arguments."""

import contextlib
import os
import types
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from rpcloader.cache.keys import files, libraries
from rpcloader.cache.keys.bytecode import WHOLE, Uses
from rpcloader.cache.keys.digest_code import CodeDigest, in_class
from rpcloader.cache.keys.digest_data import PLAIN, Unknowable
from rpcloader.cache.keys.watch import MAX_ITEMS, Watch
from rpcloader.payload.library_settings import LIBRARY_SETTINGS
from rpcloader.payload.object_graph import is_a
from rpcloader.torch_compat.seeding import plain_number

# Each costs a look at the file for every call.
_MAX_WATCHED_FILES = 32
_MIN_TABLE_ITEMS = 4
_MAX_FIELDS = 16


class ArgumentsFingerprint(CodeDigest):
    """The half of a key that stands for the arguments.

    Made for every call. Any string in the arguments may name a file.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__()
        for place, value in enumerate(args):
            self._part(f"argument {place + 1}", value)
        for name, value in kwargs.items():
            self._say("keyword", name)
            self._part(f"argument {name}", value)


class FunctionFingerprint(CodeDigest):
    """The half of a key that stands for the function: its code, and the values that it reads.

    Made once, and again when its watch says so. It may hold a dataset's whole list of files.
    """

    def __init__(self, function: object) -> None:
        super().__init__()
        self._long_containers = 0
        # The containers that it holds, in which an argument may pick a file.
        self._tables: list[Any] = []
        self._say(libraries.installed(), torch.__version__, np.__version__)
        self._say(self.watch.place(torch.get_default_dtype))
        for setting in LIBRARY_SETTINGS.values():
            for name, value in (setting.changes() or {}).items():
                if type(name) is str and (type(value) in PLAIN or type(value) is str):
                    self._say(name, value)
        call = self.watch.place(partial(in_class, type(function), "__call__"))
        if type(call) is types.FunctionType and not is_a(function, type):
            self._add_method(call, function)
        else:
            self._part("the function", function)

    def _add_path(self, text: str) -> None:
        is_wanted = not self._long_containers and len(self.files) < _MAX_WATCHED_FILES
        # A folder's time changes with every log or checkpoint that is written into it.
        if is_wanted and text not in self.files and os.path.isfile(os.path.expanduser(text)):
            self.files[text] = files.stamp_of(text)
            self._say(self.files[text])

    def files_picked_by(self, arguments: Iterable[object]) -> files.Stamps:
        """As in `imread(self.paths[index])`, where there are too many paths to watch them all."""
        found: files.Stamps = {}
        for key in map(plain_number, arguments):
            for table in self._tables if type(key) in (int, str) else ():
                if isinstance(table, Mapping):
                    item = table.get(key)
                else:
                    item = table[key] if type(key) is int and 0 <= key < len(table) else None
                for path in _texts_in(item, depth=2):
                    stamp = None if path in self.files else files.stamp_of(path)
                    found |= {path: stamp} if stamp and not stamp.is_folder else {}
        return found

    def _note_table(self, table: Any) -> None:
        if not self._long_containers and len(table) > _MIN_TABLE_ITEMS:
            self._tables.append(table)

    def _add_items(self, items: Any) -> None:
        if type(items) in (list, tuple):
            self._note_table(items)
        super()._add_items(items)

    def _add_mapping(self, mapping: Mapping[Any, Any], are_attributes: bool = False) -> None:
        if not are_attributes:
            self._note_table(mapping)
        super()._add_mapping(mapping, are_attributes)

    def _may_skip_paths_in(self, container: Any) -> bool:
        return True

    def _looks_for_paths_in(self, array: Any) -> bool:
        return bool(array.size <= MAX_ITEMS)

    @contextlib.contextmanager
    def _inside(self, container: Any) -> Iterator[None]:
        """What lies inside a long container is data, and too much to watch."""
        watch, is_long = self.watch, len(container) > MAX_ITEMS
        if is_long:
            self.watch = Watch()
        self._long_containers += is_long
        try:
            yield
        finally:
            self._long_containers -= is_long
            self.watch = watch

    def _add_array(self, array: Any) -> None:
        """One that maps a file may be far too large to read, and is known by that file."""
        if array.ndim and array.dtype.kind == "U":
            self._note_table(array)
        whole = array
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        path = whole.filename if type(whole) is np.memmap and whole.mode == "r" else None
        if path is None or _is_replaced(str(path)):
            super()._add_array(array)
            return
        start = whole.offset + array.ctypes.data - whole.ctypes.data
        self._say(str(path), start, str(array.dtype), array.shape, array.strides)
        self.files[str(path)] = files.stamp_of(str(path))
        self._say(self.files[str(path)])

    def _add_open_file(self, file: Any) -> None:
        self._say("file", file.name if isinstance(file.name, str) else None)
        if not file.closed and file.readable():
            self._say(self.watch.figure(partial(_state_of_open, file)))


class StateFingerprint(FunctionFingerprint):
    """For comparing two moments in one process, where identity will do for an open database."""

    def _part(self, label: str, obj: object, uses: Uses = WHOLE) -> None:
        try:
            super()._part(label, obj, uses)
        except Unknowable:
            self._say(id(obj))


class ResultFingerprint(CodeDigest):
    """For comparing two results."""

    def __init__(self, result: object) -> None:
        super().__init__()
        self._part("its result", result)

    def _add_notes_on(self, tensor: torch.Tensor) -> None:
        """Leaves them out. MONAI's have the addresses of transforms that were made for one call."""


def _texts_in(item: object, depth: int) -> Iterator[str]:
    if isinstance(item, str | PurePath):
        yield str(item)
    elif depth and isinstance(item, list | tuple | dict) and len(item) <= _MAX_FIELDS:
        for part in item.values() if isinstance(item, dict) else item:
            yield from _texts_in(part, depth - 1)


def _is_replaced(path: str) -> bool:
    """Whether this process still maps a file that once had this path."""
    return (
        os.fsencode(f"{os.path.realpath(path)} (deleted)") in Path("/proc/self/maps").read_bytes()
    )


def _state_of_open(file: Any) -> tuple[int, ...] | None:
    if file.closed:
        return None
    found = os.fstat(file.fileno())
    return found.st_size, found.st_mtime_ns, found.st_ctime_ns
