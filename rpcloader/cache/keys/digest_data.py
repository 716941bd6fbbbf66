"""Digests data, so that equal data gives an equal digest in any process.

A pickle would not do: its bytes depend on which strings happen to be one object, and it names code
instead of reading it. So this walks the objects itself, and asks `__reduce_ex__` only for the parts
of those that it doesn't know.
"""

import abc
import contextlib
import copyreg
import hashlib
import io
import os
import pickle
import random
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Mapping
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from rpcloader.cache.keys import files, libraries
from rpcloader.cache.keys.bytecode import WHOLE, Uses
from rpcloader.cache.keys.watch import MAX_ITEMS, Watch
from rpcloader.payload.object_graph import attributes_of, is_a
from rpcloader.payload.variable_paths import MISSING, namespaces
from rpcloader.torch_compat.generators import GENERATORS

PLAIN = frozenset([type(None), bool, int, float, complex, type(...), type(NotImplemented)])
_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition)
_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)
_MAX_WATCHED_ARRAY_BYTES = 1 << 14


class Unknowable(Exception):
    """Something can't be part of a key. `path` leads to it, from the inside out."""

    def __init__(self, what: str) -> None:
        self.what = what
        self.path: list[str] = []

    def __str__(self) -> str:
        return f"{''.join(reversed(self.path)).strip()} is {self.what}"


class _OnlyPlainData(pickle.Pickler):
    def reducer_override(self, obj: object) -> Any:
        raise pickle.PicklingError


class DataDigest(abc.ABC):
    """A digest, and what turned up on the way to it."""

    def __init__(self) -> None:
        self.watch = Watch()
        # Each with its description.
        self.generators: dict[object, str] = {}
        self.files: files.Stamps = {}
        self._hash = hashlib.blake2s()
        # The objects are kept so that a temporary one's id can't come up again.
        self._seen: dict[object, tuple[int, object]] = {}

    @property
    def digest(self) -> bytes:
        return self._hash.digest()

    def _say(self, *facts: object) -> None:
        self._hash.update(ascii(facts).encode())

    def _say_bytes(self, data: Any) -> None:
        self._say(hashlib.sha256(data).digest())  # Slower to start, and then much faster.

    def _is_new(self, obj: object, *how: object) -> bool:
        key = (id(obj), *how)
        if key in self._seen:
            self._say("again", self._seen[key][0])
            return False
        self._seen[key] = len(self._seen), obj
        return True

    def _part(self, label: str, obj: object, uses: Uses = WHOLE) -> None:
        try:
            if () in uses:
                self._add(obj)
            else:
                self._add_attributes(obj, uses)
        except Unknowable as error:
            error.path.append(label)
            raise

    @abc.abstractmethod
    def _add_attributes(self, obj: Any, uses: Uses) -> None:
        """For an object of which the code takes only these."""

    def _add(self, obj: Any) -> None:
        kind = type(obj)
        if kind is str:
            self._say(obj)
            self._add_path(obj)
        elif kind is int:
            self._say("int", hex(obj))  # Python refuses to write a huge one in decimal.
        elif kind in PLAIN:
            self._say(obj)
        elif kind is bytes:
            self._say_bytes(obj)
            if len(obj) < 4096 and b"\0" not in obj:
                self._add_path(os.fsdecode(obj))
        elif kind is tuple:
            self._add_items(obj)
        elif is_a(obj, PurePath) or kind is os.DirEntry:
            self._add(kind)
            self._add(os.fspath(obj))
        elif is_a(obj, np.generic) and not is_a(obj, np.void):
            self._say(obj.dtype.str, obj.tobytes())
            if is_a(obj, str):
                self._add_path(str(obj))
        elif not self._is_new(obj):
            return
        elif kind in (list, deque, set, frozenset):
            self.watch.items(obj)
            self._add_items(obj)
        elif kind in (dict, types.MappingProxyType):
            self._add_mapping(obj)
        elif kind is np.ndarray or kind is np.memmap:
            self._add_array(obj)
        elif is_a(obj, torch.Tensor):
            self._add_tensor(obj)
        elif kind in (bytearray, memoryview):
            self._say(kind.__name__)
            self._add_array(np.array(obj) if kind is bytearray else np.asarray(obj))
            if len(obj) <= _MAX_WATCHED_ARRAY_BYTES:
                self.watch.figure(partial(bytes, obj))
        elif not self._add_code(obj):
            self._add_object(obj)

    def _add_path(self, text: str) -> None:
        if text not in self.files and (stamp := files.stamp_of(text)):
            self.files[text] = stamp
            self._say(*stamp)

    def _add_in_bulk(self, container: Any) -> bool:
        """At the speed of C, if it is long and holds only plain data. No file is looked for."""
        if len(container) <= MAX_ITEMS or not self._may_skip_paths_in(container):
            return False
        pickled = io.BytesIO()
        pickler = _OnlyPlainData(pickled, 4)
        pickler.fast = True  # No memo, so equal data gives equal bytes.
        try:
            pickler.dump(container)
        except (pickle.PicklingError, ValueError, RecursionError):
            return False  # It holds other things, or itself.
        self._say_bytes(pickled.getbuffer())
        return True

    def _may_skip_paths_in(self, container: Any) -> bool:
        return type(container) is not dict and set(map(type, container)) <= PLAIN

    def _add_items(self, items: Any) -> None:
        self._say(type(items).__name__, len(items))
        if isinstance(items, set | frozenset):
            items = sorted(items, key=repr)
        if not self._add_in_bulk(items):
            with self._inside(items):
                for place, item in enumerate(items):
                    self._part(f"[{place}]", item)

    def _add_mapping(self, mapping: Mapping[Any, Any], are_attributes: bool = False) -> None:
        self._say("dict", len(mapping))
        self.watch.items(mapping.keys())
        self.watch.items(mapping.values())
        if not self._add_in_bulk(mapping):
            with self._inside(mapping):
                for key, value in list(mapping.items()):
                    if type(key) is str and key.isidentifier():
                        self._say(key)  # A field's name, even if some folder has it too.
                    else:
                        self._add(key)
                    self._part(f".{key}" if are_attributes else f"[{key!r:.40}]", value)

    def _inside(self, container: Any) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _add_array(self, array: Any) -> None:
        self._say("array", str(array.dtype), array.shape, array.flags.f_contiguous)
        if array.dtype.hasobject:
            self._add(array.tolist())
            return
        self._say_bytes(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        if array.dtype.kind in "US" and self._looks_for_paths_in(array):
            self._add(array.tolist())
        if array.nbytes <= _MAX_WATCHED_ARRAY_BYTES:
            self.watch.figure(array.tobytes)

    def _looks_for_paths_in(self, array: Any) -> bool:
        return True

    def _add_tensor(self, tensor: torch.Tensor) -> None:
        self._add(type(tensor))
        self._add_notes_on(tensor)
        if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
            self._add_reduced(tensor)
            return
        plain = torch.Tensor.as_subclass(tensor, torch.Tensor).detach()
        self._say(plain.dtype, plain.shape, plain.stride(), plain.device, tensor.requires_grad)
        self._say_bytes(_bytes_in(plain))
        if plain.is_cpu and plain.nbytes <= _MAX_WATCHED_ARRAY_BYTES:
            self.watch.figure(lambda: _bytes_in(plain).tobytes())

    def _add_notes_on(self, tensor: torch.Tensor) -> None:
        self._add_mapping(vars(tensor), are_attributes=True)

    def _add_object(self, obj: Any) -> None:
        kind = type(obj)
        if is_a(obj, random.SystemRandom):
            raise Unknowable("a source of random numbers")
        if issubclass(kind, GENERATORS):
            self._say("generator")  # Its state doesn't matter, as a draw from it is refused.
            self.generators[obj] = f"a {kind.__name__} that it holds or is given"
        elif kind in _LOCKS or kind is object:
            self._say(kind.__name__, _name_of_sentinel(obj) if kind is object else None)
        elif kind in _FILES:
            self._add_open_file(obj)
        elif obj is os.environ:
            self._say("environ")  # The variables that the code names are added with it.
        elif is_a(obj, weakref.ref):
            self._add(obj())
        elif is_a(obj, torch.UntypedStorage | torch.TypedStorage):
            self._add(torch.empty(0, dtype=torch.uint8, device=obj.device).set_(obj.untyped()))
        elif hasattr(kind, "__next__") and kind is not io.BytesIO:
            raise Unknowable(f"an iterator ({kind.__name__}), which gives another item each time")
        else:
            self._add_reduced(obj)

    def _add_open_file(self, file: Any) -> None:
        raise Unknowable("an open file")

    def _add_reduced(self, obj: Any) -> None:
        kind = type(obj)
        self._add(kind)
        try:
            reduce = copyreg.dispatch_table.get(kind)
            reduced: Any = reduce(obj) if reduce else obj.__reduce_ex__(4)
        except Exception as error:
            raise Unknowable(f"a {kind.__name__}, which can't be pickled ({error})") from error
        self.watch.items(attributes_of(obj).values())
        for base in kind.__mro__:
            for slot in vars(base).values() if "__slots__" in vars(base) else ():
                if isinstance(slot, types.MemberDescriptorType):
                    self.watch.place(partial(_in_slot, slot, obj))
        if isinstance(reduced, str):
            self._say(getattr(obj, "__module__", None), reduced)
            self._add(attributes_of(obj).get("__wrapped__"))
            return
        make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        self._add((make, arguments))
        if type(state) is dict:
            self._add_mapping(state, are_attributes=True)
        else:
            self._add(state)
        self._add_hidden(obj, state if type(state) is dict else {})
        self._add(items and list(items))
        self._add(pairs and list(pairs))
        if is_a(obj, dict):
            self.watch.items(dict.keys(obj))
            self.watch.items(dict.values(obj))
        elif is_a(obj, list | set):
            self.watch.items(obj)
        if is_a(obj, os.PathLike):
            self._add(os.fspath(obj))

    @abc.abstractmethod
    def _add_hidden(self, obj: Any, state: Mapping[str, object]) -> None:
        """The attributes that it has left out of its pickled `state`."""

    @abc.abstractmethod
    def _add_code(self, obj: Any) -> bool:
        """False if it is not code."""


def _in_slot(slot: types.MemberDescriptorType, obj: object) -> object:
    try:
        return slot.__get__(obj)
    except AttributeError:
        return MISSING


def _name_of_sentinel(sentinel: object) -> list[str]:
    """Two `object()`s differ only in the variables that hold them."""
    modules = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
    spaces = [space for space in modules if type(space) is dict and not libraries.owns(space)]
    spaces += map(vars, namespaces.values())
    return sorted({name for space in spaces for name, value in space.items() if value is sentinel})


def _bytes_in(tensor: torch.Tensor) -> Any:
    dense = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
