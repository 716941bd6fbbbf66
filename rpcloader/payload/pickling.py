"""Pickles any object, with the bytes of its tensors and arrays kept out of the pickle."""

import dis
import functools
import hashlib
import io
import math
import operator
import pickle
import sys
import types
import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from rpcloader import stored_names
from rpcloader.errors import RpcLoaderError
from rpcloader.introspection.functions import SCRIPT_NAMES, module_of
from rpcloader.introspection.object_graph import is_a, optional_attribute
from rpcloader.net.messages import InlinePayload
from rpcloader.payload import reducers, shared_memory
from rpcloader.payload.buffers import plain_batch, small_buffers
from rpcloader.payload.buffers.allocators import Bytes
from rpcloader.payload.buffers.coded_batch import CodedBatch
from rpcloader.payload.buffers.tensors import (
    Buffer,
    Reduction,
    Storage,
    reduce_array,
    reduce_tensor,
)
from rpcloader.payload.large_arrays import checksum_of_items
from rpcloader.payload.long_lists import RequestUnpickler
from rpcloader.payload.mapped_files import MappedFiles
from rpcloader.payload.requests import Batch, unchanged
from rpcloader.payload.shared_memory import SharedPart
from rpcloader.torch_compat.ranks import job_name
from rpcloader.torch_compat.seeding import GLOBAL_GENERATORS, global_generator

# Each buffer has an entry in a control message. Buffers beyond this many go inside the pickle.
_MAX_BUFFERS = 100_000
# This prefix marks a request with only a list of indices, whose pickle names no class.
INDEX_BATCH = b"B"
# This prefix marks a batch's request that has its epoch's seeds, and their length, in front.
SEEDED_BATCH = b"S"
_SEEDS_START = len(SEEDED_BATCH) + 4
_GENERATOR_NAMES = {id(generator): name for name, generator in GLOBAL_GENERATORS.items()}
_CODE = (types.FunctionType, type, types.ModuleType, reducers.CACHED_FUNCTION)

# Classes that travel by value are known on both sides by a token. Sent back by value, they would
# make cloudpickle overwrite the methods of the trainer's own class with copies.
_tokens: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_classes_named: Counter[str] = Counter()
# Buffers are compared in pieces of this size, because comparing needs as much memory again.
_COMPARED_BYTES = 1 << 20
# This stands in the pickle for each buffer that we have set aside. Other libraries' buffers may
# hold anything, so they stay in the pickle, and so on the encrypted channel.
_PLACEHOLDER = pickle.PickleBuffer(bytearray())
_stays_in_band = functools.partial(operator.is_not, _PLACEHOLDER)


@stored_names.stable_name
@dataclass(eq=False)
class Payload:
    """A pickle and its tensors' bytes. The buffers may still be the tensors' own memory."""

    head: bytes
    buffers: list[Buffer] = field(default_factory=list)
    # The classes in the pickle that travel by value. A request keeps them alive for results to
    # name.
    classes: tuple[type, ...] = ()
    # For a build step: the trainer's arrays in shared memory that it holds copies of.
    shared: tuple[SharedPart, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        classes = {_tokens[kind]: _pickle_class(kind) for kind in self.classes}
        return _restore_payload, (self.head, self.buffers, classes)

    @property
    def size(self) -> int:
        size = len(self.head)
        for buffer in self.buffers:
            size += len(buffer.data)
        return size

    def inline(self) -> InlinePayload:
        return InlinePayload(self.head, [bytearray(buffer.data.data) for buffer in self.buffers])

    def snapshot(self) -> "Payload":
        """Returns a copy that later changes to the original tensors can't reach."""
        buffers = [Buffer(buffer.data.copy()) for buffer in self.buffers]
        shared = [part._replace(checksum=checksum_of_items(part.items)) for part in self.shared]
        return Payload(self.head, buffers, self.classes, tuple(shared))

    def head_without_tokens(self) -> bytes:
        """Returns the head with classes' names for their tokens, which differ in every run."""
        head = self.head
        for kind in self.classes:
            head = head.replace(_tokens[kind].encode(), kind.__qualname__.encode())
        return head

    def same_bytes(self, other: "Payload", but: Iterable[SharedPart] = ()) -> bool:
        """Compares all but the contents of the given arrays of `other`."""
        skipped = {part.buffer for part in but}
        return self.head == other.head and all(
            index in skipped or _equal(mine.data, theirs.data)
            for index, (mine, theirs) in enumerate(zip(self.buffers, other.buffers, strict=True))
        )


def _equal(mine: Bytes, theirs: Bytes) -> bool:
    pieces = (slice(at, at + _COMPARED_BYTES) for at in range(0, len(mine), _COMPARED_BYTES))
    return len(mine) == len(theirs) and all(np.array_equal(mine[p], theirs[p]) for p in pieces)


def _pickle_class(kind: type) -> bytes:
    try:
        return pickle.dumps(kind)  # A name lets a spawned process find its own class.
    except (pickle.PicklingError, AttributeError):
        return reducers.dumps(kind)


def _restore_payload(head: bytes, buffers: list[Buffer], classes: dict[str, bytes]) -> Payload:
    found = {token: _classes.get(token) or pickle.loads(data) for token, data in classes.items()}
    for token, kind in found.items():
        _register(token, kind)
    return Payload(head, buffers, tuple(found.values()))


class TooLarge(Exception):
    """Packing was broken off at the limit that it was given."""


class _LimitedFile(io.BytesIO):
    limit_bytes = math.inf

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self.limit_bytes:
            raise TooLarge
        return super().write(data)


class _Pickler(reducers.Pickler):
    """The base of all our picklers. It keeps the bytes of tensors and arrays out of the pickle."""

    # Whether a view that overlaps itself (expand, unfold) stays a view, if that takes fewer bytes.
    compact = False

    def __init__(self, limit_bytes: float = math.inf) -> None:
        self._file = io.BytesIO()
        if limit_bytes < math.inf:
            self._file = _LimitedFile()
            self._file.limit_bytes = limit_bytes
        self._aside = _Aside(limit_bytes)
        self._classes: list[type] = []
        super().__init__(self._file, protocol=5, buffer_callback=_stays_in_band)

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if (kind is types.FunctionType or kind is type) and _is_ours(obj):
            return NotImplemented  # This skips cloudpickle's slow check that the name works.
        reduction = None
        if kind is np.ndarray:
            reduction = reduce_array(obj, self._aside.add)
        elif issubclass(kind, torch.Tensor):
            reduction = reduce_tensor(obj, self._aside.add, self.compact)
        elif kind in reducers.BY_TYPE:
            reduction = reducers.BY_TYPE[kind](obj)
        elif id(obj) in _GENERATOR_NAMES:
            # `from random import randint` leads to a global generator. A copy of that would never
            # be seeded.
            reduction = global_generator, (_GENERATOR_NAMES[id(obj)],)
        return reduction or self.reduce_other(obj)

    def reduce_other(self, obj: Any) -> Any:
        if optional_attribute(obj, "__class__") is None:
            return NotImplemented  # cloudpickle's isinstance() would raise.
        return super().reducer_override(obj)

    def payload(self) -> Payload:
        return Payload(self._file.getvalue(), self._aside.buffers, tuple(self._classes))


def _is_ours(obj: Any) -> bool:
    return str(obj.__module__).startswith("rpcloader.") and "<" not in obj.__qualname__


class _Aside:
    """Collects the buffers. Inside the pickler they would form a cycle that keeps batches alive."""

    def __init__(self, limit_bytes: float) -> None:
        self.buffers: list[Buffer] = []
        self._room_bytes = limit_bytes

    def add(self, buffer: Buffer) -> object:
        self._room_bytes -= len(buffer.data)
        if self._room_bytes < 0:
            raise TooLarge
        if len(self.buffers) >= _MAX_BUFFERS:
            return bytearray(buffer.data.data)
        self.buffers.append(buffer)
        return _PLACEHOLDER


class ResultPickler(_Pickler):
    def reduce_other(self, obj: Any) -> Any:
        if type(obj) is CodedBatch:
            return obj.reduce(self._aside.add)
        if is_a(obj, type) and obj in _tokens:
            self._classes.append(obj)
            return _class_for, (_tokens[obj],)
        return super().reduce_other(obj)


class _DetachingPickler(ResultPickler):
    def reducer_override(self, obj: Any) -> Any:
        if issubclass(type(obj), torch.Tensor) and not obj.is_leaf:
            return unchanged, (obj.detach(),)
        return super().reducer_override(obj)


@stored_names.pickled_under("rpcloader.wire.codec")
def _class_for(token: str) -> type:
    return _classes[token]


def _register(token: str, kind: type) -> None:
    _tokens[kind] = token
    _classes[token] = kind


def _token_for(kind: type) -> str:
    """Returns a class's token. One job's ranks choose the same ones, so they can share a build."""
    if kind not in _tokens:
        name = f"{kind.__module__}.{kind.__qualname__}"
        _classes_named[name] += 1
        origin = f"{job_name() or uuid.uuid4()} {name} {_classes_named[name]}"
        _register(hashlib.blake2b(origin.encode(), digest_size=16).hexdigest(), kind)
    return _tokens[kind]


def class_by_value(make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    return _classes.get(arguments[-2]) or make(*arguments)


def register_copy(token: str, copy: type) -> None:
    """Has a result that holds an instance of `copy` name the original class, if that is here."""
    _tokens[copy] = token
    _classes.setdefault(token, copy)


def _code_from(
    make: Callable[..., types.CodeType],
    arguments: tuple[Any, ...],
    filename: str,
    python: tuple[int, int] | None = None,
) -> types.CodeType:
    """Refuses another Python's bytecode, which would crash the process or compute nonsense."""
    if python is None:
        # Older pickles name no version. All code has a RESUME, whose number most versions change.
        opcodes = next(each for each in arguments if type(each) is bytes)[::2]
        is_foreign = "RESUME" in dis.opmap and dis.opmap["RESUME"] not in opcodes
    else:
        is_foreign = python != sys.version_info[:2]
    if is_foreign:
        raise RpcLoaderError(
            f"code from {filename} was pickled by another minor version of Python, and can't run "
            "in this one. Open the pickle with the Python that wrote it, or make the object again."
        )
    return make(*arguments).replace(co_filename=filename)


def token_of(kind: type) -> str:
    return _tokens[kind]


def classes_by_token() -> Mapping[str, type]:
    return _classes


class ReferencedCode(NamedTuple):
    """The code that a pickle refers to."""

    by_value: list[types.FunctionType | type]
    by_name: list[types.FunctionType | type | types.ModuleType]

    @property
    def functions_by_value(self) -> list[types.FunctionType]:
        return [code for code in self.by_value if isinstance(code, types.FunctionType)]


class _SharedGlobals(NamedTuple):
    present: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        present = self.present
        names = {name: present[name] for name in ("__package__", "__file__") if name in present}
        return stored_names.call, ("shared_globals", present["__name__"], names)


class RequestPickler(_Pickler):
    """Packs one object for a node, and notes the code that it refers to.

    The functions in all build steps share their globals there. Those in a request have their own.
    """

    compact = True

    def __init__(
        self,
        replace: Callable[[Any], Reduction | None] | None = None,
        is_step: bool = False,
        limit_bytes: float = math.inf,
    ) -> None:
        super().__init__(limit_bytes)
        self._replace, self._is_step = replace, is_step
        self._mapped_files = MappedFiles(small_views_too=is_step)
        self._shared_finder = shared_memory.SharedMemoryFinder()
        self._shared: list[SharedPart] = []
        self.referenced = ReferencedCode([], [])

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if (kind is types.FunctionType or kind is type) and stored_names.is_listed(obj):
            return stored_names.find, (obj.__name__,)  # A pickled handle holds its build steps.
        if (kind is np.ndarray or kind is np.memmap) and (
            by_path := self._mapped_files.reduce(obj)
        ):
            return by_path
        is_array = kind is np.ndarray or kind is torch.Tensor
        if self._is_step and is_array and self._shared_finder.is_shared(obj):
            self._shared.append(part := shared_memory.part_for(obj, len(self._aside.buffers)))
            reduction = super().reducer_override(obj)
            if reduction is NotImplemented:  # An array of text or records has no buffer of its own.
                self._shared[-1], reduction = part._replace(buffer=-1), None
            return shared_memory.reduce_as_copy(part.key, obj, reduction)
        return super().reducer_override(obj)

    def reduce_other(self, obj: Any) -> Any:
        kind = type(obj)
        if self._replace and (replacement := self._replace(obj)):
            if kind is types.FunctionType:
                self.referenced.by_name.append(obj)
            return replacement
        if kind is types.FunctionType and self._is_step and module_of(obj):
            self.globals_ref.setdefault(id(obj.__globals__), _SharedGlobals(obj.__globals__))
        if kind is types.CodeType:
            # cloudpickle drops the file's name, which tracebacks and debuggers need.
            return _code_from, (
                *self.dispatch_table[kind](obj),
                obj.co_filename,
                sys.version_info[:2],
            )
        reduction = super().reduce_other(obj)
        if reduction is NotImplemented:
            if issubclass(kind, _CODE):
                self.referenced.by_name.append(obj)
        elif kind is types.FunctionType:
            self.referenced.by_value.append(obj)
        elif len(reduction) > 2:  # A class by value has a state, unlike a nameless built-in type.
            self.referenced.by_value.append(obj)
            self._classes.append(obj)
            # The token takes the place of cloudpickle's own id, which differs from rank to rank.
            make, (*arguments, _, extra), *state = reduction
            state[0][0].update(_equal_overrides(obj))
            return class_by_value, (make, (*arguments, _token_for(obj), extra)), *state
        return reduction

    def pack(self, obj: object) -> Payload:
        self.dump(obj)
        # The node learns each class's token. What the script has under its own name is listed with
        # None.
        known: list[tuple[str | None, Any]] = [(_tokens[kind], kind) for kind in self._classes]
        if self._is_step:
            known += [(None, code) for code in self.referenced.by_value if _script_names(code)]
        if known:
            self.dump(known)  # This second pickle shares the first one's memo.
        payload = self.payload()
        payload.shared = tuple(self._shared)
        return payload


def _equal_overrides(kind: type) -> dict[str, object]:
    """Returns the attributes that a class sets to the very value that it would inherit.

    cloudpickle leaves those out, so a later change to the base class would show through.
    """
    inherited = {name: value for base in kind.__bases__[::-1] for name, value in vars(base).items()}
    return {
        name: value
        for name, value in sorted(vars(kind).items())
        if not name.endswith("_") and name in inherited and inherited[name] is value
    }


def _script_names(code: Any) -> bool:
    is_the_scripts = code.__module__ in SCRIPT_NAMES
    return is_the_scripts and vars(sys.modules[code.__module__]).get(code.__qualname__) is code


def pack_request(obj: object) -> Payload:
    return RequestPickler().pack(obj)


def pack_batch(seed: int, indices: Any, places: Sequence[int] | None = None) -> Payload:
    """Packs a Batch request, which the sampler's later changes to `indices` can't reach."""
    if type(indices) is list and set(map(type, indices)) == {int}:
        return Payload(INDEX_BATCH + pickle.dumps((seed, indices, places)))
    return pack_request(Batch(seed, indices, places)).snapshot()


def with_seeds(batch: Payload, seeds: bytes) -> Payload:
    """Adds the epoch's seeds to a request, which may have been packed before they were known."""
    if batch.head.startswith(SEEDED_BATCH):
        return batch
    head = b"".join((SEEDED_BATCH, len(seeds).to_bytes(4, "little"), seeds, batch.head))
    return Payload(head, batch.buffers, batch.classes)


def split_seeds(head: bytes) -> tuple[bytes, bytes]:
    """Returns the seeds that `with_seeds` has added, and the head of the request itself."""
    end = _SEEDS_START + int.from_bytes(head[len(SEEDED_BATCH) : _SEEDS_START], "little")
    return head[_SEEDS_START:end], head[end:]


def unpack_request(head: bytes, buffers: Sequence[Storage]) -> Any:
    if head.startswith(SEEDED_BATCH):
        seeds, head = split_seeds(head)
        seed, indices, places, _ = unpack_request(head, buffers)
        return Batch(seed, indices, places, seeds)
    if head.startswith(INDEX_BATCH):
        return Batch(*pickle.loads(head[len(INDEX_BATCH) :]))
    file = io.BytesIO(head)
    unpickler = RequestUnpickler(file, buffers=buffers)
    obj = unpickler.load()
    if file.tell() < len(head):
        for token, code in unpickler.load():
            if token:
                _register(token, code)
            else:
                # torch's DataPipes use the standard pickle, which must find this code by its name.
                script = sys.modules.setdefault(code.__module__, sys.modules["__main__"])
                setattr(script, code.__qualname__, code)
    return obj


def pack_result(obj: object, limit_bytes: float = math.inf, *, detach: bool = False) -> Payload:
    """Packs a result. With `detach`, tensors that autograd computed lose `requires_grad`."""
    if limit_bytes == math.inf and (described := plain_batch.pack(obj)):
        return Payload(*described)
    pickler = (_DetachingPickler if detach else ResultPickler)(limit_bytes)
    pickler.dump(obj)
    return pickler.payload()


def unpack_result(head: bytes | bytearray, buffers: Sequence[Storage]) -> Any:
    if head.startswith(small_buffers.PREFIX):
        head, buffers = small_buffers.split(head, buffers)
    if head.startswith(plain_batch.PREFIX):
        return plain_batch.unpack(head, buffers)
    return pickle.loads(head, buffers=buffers)
