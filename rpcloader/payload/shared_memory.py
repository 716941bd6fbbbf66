"""Stands in for the memory that torch's forked workers share with the trainer.

A `multiprocessing.Value`, a tensor after `share_memory_()` and any array over such memory are sent
as copies, each under a key. The trainer then adds the values that have changed to its requests, and
the worker writes them into its copies. Only small arrays are followed in this way. A change to a
large one is an error, and so is any write by a worker, which no other process would see.
"""

import bisect
import contextlib
import ctypes
import functools
import hashlib
import mmap
import pickle
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rpcloader.errors import DatasetMismatchError
from rpcloader.introspection.object_graph import Parts, code_parts, data_parts, is_a, walk
from rpcloader.payload.buffers.tensors import Reduction
from rpcloader.payload.large_arrays import LargeArrays, checksum_of_items
from rpcloader.payload.reducers import is_raw_value
from rpcloader.torch_compat.ranks import job_name

# The smallest arrays are followed, up to these totals. They are compared for every batch.
_MAX_FOLLOWED_BYTES, _MAX_FOLLOWED_ARRAYS = 64 << 10, 64
_MAPPINGS = Path("/proc/self/maps")
_MAX_DEPTH, _MAX_ITEMS, _MAX_PARTS = 12, 64, 20_000

# The same array has the same key in every step, so that an unchanged dataset pickles alike.
_keys: dict[object, str] = {}

# For each position at which the values changed: that position, and the values from there on.
ValueChanges = tuple[tuple[int, bytes], ...]


class SharedPart(NamedTuple):
    """A tensor or array of the trainer's that lies in shared memory, and that a step holds."""

    key: str
    # A view of the trainer's live memory.
    items: NDArray[Any]
    # The index of its bytes among the payload's buffers.
    buffer: int
    # The object itself, if it is a tensor.
    tensor: torch.Tensor | None = None
    name: str = ""
    # The checksum of the bytes that were sent. It is taken with the payload's snapshot.
    checksum: int = 0


def items_of(obj: Any) -> NDArray[Any]:
    """Returns a writable view of a tensor's or an array's items, as opaque bytes."""
    if is_a(obj, np.ndarray):
        view: NDArray[Any] = obj.view(f"V{obj.itemsize}")
        return view
    storage = torch.empty(0, dtype=torch.uint8, device="cpu").set_(obj.untyped_storage()).numpy()
    size = obj.itemsize
    strides = [step * size for step in obj.stride()]
    return np.ndarray(obj.shape, f"V{size}", storage, obj.storage_offset() * size, strides)


def _address_of(obj: Any) -> int | None:
    """Returns None for anything but a dense CPU tensor, an array of data or a raw ctypes value."""
    if is_a(obj, np.ndarray):
        return int(obj.ctypes.data) if obj.nbytes and not obj.dtype.hasobject else None
    if type(obj) in (torch.Tensor, torch.nn.Parameter):
        is_dense = obj.is_cpu and obj.layout is torch.strided and not obj.is_nested
        return int(obj.data_ptr()) if is_dense and obj.numel() and not obj.is_quantized else None
    return ctypes.addressof(obj) if is_raw_value(obj) else None


class SharedMemoryFinder:
    """Tells, for one pickle, which tensors and arrays lie in memory that a fork would share."""

    @functools.cached_property
    def _bounds(self) -> list[int]:
        """The start and the end of each shared mapping that is memory and not a file, in order."""
        return [
            int(bound, 16)
            for line in _MAPPINGS.read_bytes().splitlines()
            if b" rw-s " in line and (b" /dev/shm/" in line or line.endswith(b"(deleted)"))
            for bound in line.split()[0].split(b"-")
        ]

    def is_shared(self, obj: Any) -> bool:
        if is_a(obj, np.ndarray) and obj.base is None:
            return False  # NumPy has allocated it.
        if (address := _address_of(obj)) is None:
            return False
        if is_a(obj, torch.Tensor) and (obj.is_shared() or obj.untyped_storage().resizable()):
            return bool(obj.is_shared())
        return bisect.bisect(self._bounds, address) % 2 == 1


def part_for(obj: Any, buffer: int) -> SharedPart:
    items = items_of(obj)
    layout = items.shape, items.strides, items.itemsize
    if (place := (items.ctypes.data, layout)) not in _keys:
        # The ranks of one job choose the same keys, so that they can share a build.
        origin = f"{job_name() or uuid.uuid4()} {len(_keys)} {layout}"
        _keys[place] = hashlib.blake2b(origin.encode(), digest_size=8).hexdigest()
    return SharedPart(_keys[place], items, buffer, obj if is_a(obj, torch.Tensor) else None)


def reduce_as_copy(key: str, obj: Any, reduction: Reduction | None) -> Reduction:
    """Wraps the object's ordinary reduction, so that the node notes its copy under the key."""
    make, arguments, *state = reduction or (_array_from, (obj.tobytes(), obj.dtype, obj.shape))
    return receive_copy, (key, make, arguments), *state


def _array_from(data: bytes, dtype: np.dtype[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    return np.frombuffer(data, dtype).reshape(shape).copy()


def names_by_address(root: object, name: str) -> dict[int | None, str]:
    """Finds the paths of the tensors and arrays in `root`, for messages."""
    names: dict[int | None, str] = {}
    for path, part in walk(root, name, _all_parts, _MAX_DEPTH, _MAX_PARTS):
        names.setdefault(_address_of(part), path.removesuffix("._obj").lstrip("."))
    return names


def _all_parts(obj: object) -> Parts:
    yield from data_parts(obj, _MAX_ITEMS)
    yield from code_parts(obj)


def followed_among(arrays: Mapping[str, NDArray[Any]]) -> list[str]:
    """Returns the keys of the arrays that are small enough to follow the trainer."""
    keys, room = [], _MAX_FOLLOWED_BYTES
    for key in sorted(arrays, key=lambda key: arrays[key].nbytes)[:_MAX_FOLLOWED_ARRAYS]:
        room -= arrays[key].nbytes
        keys += [key] if room >= 0 else []
    return keys


def values_at(changes: ValueChanges | list[tuple[int, bytes]], position: int) -> bytes:
    index = bisect.bisect(changes, position, key=lambda change: change[0])
    return changes[index - 1][1] if index else b""


class _ReceivedArray:
    """A tensor or an array that a build step has brought."""

    def __init__(self, obj: Any) -> None:
        self.tensor = obj if is_a(obj, torch.Tensor) else None
        self._items = items_of(obj)
        self._address = self._items.ctypes.data

    @property
    def items(self) -> NDArray[Any]:
        # A `__setstate__` may call `share_memory_()`, which moves the tensor. The node's workers
        # would then overwrite each other's values.
        if (tensor := self.tensor) is not None and tensor.data_ptr() != self._address:
            self._items, self._address = items_of(tensor), tensor.data_ptr()
            if tensor.is_shared():
                make_private(self._items)
        return self._items


class SharedCopies:
    """A worker's copies of the trainer's shared arrays. It updates them, and notices a write."""

    def __init__(self) -> None:
        # Several steps may each have brought a copy of one array.
        self._copies: dict[str, list[_ReceivedArray]] = {}
        self._checksums: dict[str, int] = {}
        # The keys of the small arrays, and all the others. They are sorted at the first check.
        self._by_size: tuple[list[str], LargeArrays] | None = None
        # The values that are in force, and the contents that they have replaced.
        self._values = b""
        self._replaced: dict[str, bytes] = {}
        self._written: NDArray[Any] | None = None

    def receive(self, key: str, make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """Unpickles a copy. Its contents are the newest, so the earlier copies get them too."""
        copy = make(*arguments)
        with self.as_built():
            self._copies.setdefault(key, []).append(_ReceivedArray(copy))
            *others, items = self._items(key)
            for earlier in others:
                earlier[...] = items
            self._checksums[key], self._by_size = checksum_of_items(items), None
        return copy

    def adopt(self, old: Iterable[tuple[str, Any]], new: Mapping[str, Any]) -> None:
        """Has the parts of a restored object follow the trainer, as the replaced one's did."""
        keys = {items.ctypes.data: key for key in self._copies for items in self._items(key)}
        for path, part in old if keys else ():
            if (key := keys.get(_address_of(part) or 0)) and is_a(part, np.ndarray | torch.Tensor):
                original = self._items(key)[0]
                if type(new.get(path)) is type(part) and new[path].shape == original.shape:
                    self._copies[key].append(_ReceivedArray(new[path]))
                    self._write(key, original.tobytes())

    def accept_contents(self) -> None:
        """Ends the build. What a RemoteDataset's own steps have written is no worker's write."""
        for key in self._copies:
            was = self._checksums[key]
            if changed := [a for a in self._items(key) if checksum_of_items(a) != was]:
                self._write(key, changed[0].tobytes())

    def follow(self, values: bytes) -> None:
        """Puts a request's values in force. An array that they don't name is as it was built."""
        if values != self._values:
            wanted = pickle.loads(values) if values else {}
            for key, data in (self._replaced | wanted).items():
                if key in self._copies:  # A module that holds it may not be imported here.
                    self._replaced.setdefault(key, self._items(key)[0].tobytes())
                    self._write(key, data)
            self._values = values
            self._replaced = {key: data for key, data in self._replaced.items() if key in wanted}

    @contextlib.contextmanager
    def as_built(self) -> Iterator[None]:
        values = self._values
        self.follow(b"")
        try:
            yield
        finally:
            self.follow(values)

    def _items(self, key: str) -> list[NDArray[Any]]:
        return [copy.items for copy in self._copies[key]]

    def _write(self, key: str, data: bytes) -> None:
        for items in self._items(key):
            items[...] = np.frombuffer(data, items.dtype).reshape(items.shape)
        self._checksums[key] = zlib.crc32(data)
        if self._by_size and key not in self._by_size[0]:
            self._by_size = None  # The large arrays' checksums are outdated.

    def refuse_writes(self, root: object, is_last: bool) -> None:
        """Raises, from then on, if the user's code has written to a copy that `root` holds.

        `is_last` says that no later check may come, so that this one must miss nothing.
        """
        if not self._copies:
            return
        small, large = self._by_size = self._by_size or self._sorted_by_size()
        if self._written is None:
            arrays = self._with_checksums(small)
            self._written = next((a for a, was in arrays if checksum_of_items(a) != was), None)
        if self._written is None:
            self._written = large.first_changed(is_last)
        if self._written is not None:
            name = names_by_address(root, "").get(self._written.ctypes.data, "a global variable")
            raise DatasetMismatchError(
                f"a worker wrote to {name}, which is in shared memory. With torch the trainer and "
                "the other workers would see that, but a node has only a copy. Return the "
                "information with the sample, use rpcloader.cached in place of a shared cache, or "
                "give the dataset a clone() if nobody else needs to see the write."
            )

    def _sorted_by_size(self) -> tuple[list[str], LargeArrays]:
        small = followed_among({key: self._items(key)[0] for key in self._copies})
        large = [key for key in self._copies if key not in small]
        tensors = (copy.tensor for key in large for copy in self._copies[key])
        return small, LargeArrays(self._with_checksums(large), tensors)

    def _with_checksums(self, keys: Iterable[str]) -> Iterator[tuple[NDArray[Any], int]]:
        return ((items, self._checksums[key]) for key in keys for items in self._items(key))


# The copies that build steps have brought to this process.
received = SharedCopies()


def receive_copy(key: str, make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return received.receive(key, make, arguments)


def make_private(items: NDArray[Any]) -> None:
    """Replaces this process's mapping of the array by a copy, so that no other sees its writes."""
    ends = [(length - 1) * step for length, step in zip(items.shape, items.strides, strict=True)]
    start = items.ctypes.data + sum(end for end in ends if end < 0)
    size = start % mmap.PAGESIZE + sum(map(abs, ends)) + items.itemsize
    start, size = start - start % mmap.PAGESIZE, size + -size % mmap.PAGESIZE
    contents = bytes((ctypes.c_char * size).from_address(start))
    remap = ctypes.CDLL(None, use_errno=True).mmap
    remap.restype = ctypes.c_void_p
    remap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    map_fixed = 0x10  # Python's mmap module doesn't have this flag.
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | map_fixed
    if remap(start, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0) != start:
        raise OSError(ctypes.get_errno(), "shared memory can't be replaced by a copy")
    ctypes.memmove(start, contents, size)
