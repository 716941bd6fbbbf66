"""A result as the parts of a record: notes about it, its pickle, and its tensors' bytes."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from rpcloader.cache.keys import files
from rpcloader.payload.buffers.allocators import Recycler, bytes_of
from rpcloader.payload.buffers.tensors import Storage
from rpcloader.payload.pickling import Payload, classes_by_token, token_of, unpack_result

# This goes into every key, so that an entry in another format is never found.
FORMAT = b"2"
_SPARE_BYTES = 256 << 20
# Large buffers are reused, because faulting in fresh pages costs more than the copy.
_recycle = Recycler(_SPARE_BYTES)
# For a smaller buffer, recycling costs more than it saves.
_MIN_RECYCLED_BYTES = 2 << 20


def _allocate(size: int) -> tuple[Storage, memoryview]:
    if size < _MIN_RECYCLED_BYTES:
        return (small := bytearray(size)), memoryview(small)
    return (large := _recycle(size)), bytes_of(large).data


class _Notes(msgspec.Struct, array_like=True):
    # The files and environment variables that the call read, and that its key doesn't cover.
    paths: list[bytes]
    stamps: list[bytes]
    # A class from a script is pickled as a token, which each run of the script picks anew.
    class_names: dict[str, str]


_decode = msgspec.msgpack.Decoder(_Notes).decode


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def parts_of(payload: Payload, read: files.Stamps) -> list[memoryview]:
    notes = _Notes(
        list(map(_as_bytes, read)),
        [ascii(stamp).encode() for stamp in read.values()],
        {token_of(kind): _name_of(kind) for kind in payload.classes},
    )
    buffers = (buffer.data.data for buffer in payload.buffers)
    return [memoryview(msgspec.msgpack.encode(notes)), memoryview(payload.head), *buffers]


def copy_of(payload: Payload) -> Any:
    """Returns a copy of the result, just as a cache hit would."""
    buffers = [_allocate(len(buffer.data)) for buffer in payload.buffers]
    for (_, view), buffer in zip(buffers, payload.buffers, strict=True):
        view[:] = buffer.data.data
    return unpack_result(payload.head, [storage for storage, _ in buffers])


class Lookup:
    """Receives one entry from the stores. `classes` are those whose code the key covers."""

    def __init__(self, classes: Iterable[type]) -> None:
        self.read: files.Stamps = {}
        self._classes = classes
        self._parts: list[tuple[Storage, memoryview]] = []

    def allocate(self, sizes: Sequence[int]) -> list[memoryview]:
        self._parts = list(map(_allocate, sizes))
        return [view for _, view in self._parts]

    def is_fresh(self, parts: list[memoryview]) -> bool:
        self._notes = notes = _decode(parts[0])
        if not (notes.paths or notes.class_names):
            return True
        paths = [path.decode(errors="surrogatepass") for path in notes.paths]
        self.read = {path: files.stamp_of(path) for path in paths}
        return [ascii(stamp).encode() for stamp in self.read.values()] == notes.stamps and all(
            map(self._own_token, notes.class_names.values())
        )

    def _own_token(self, name: str) -> str | None:
        kinds = {kind for kind in self._classes if _name_of(kind) == name}
        is_clear = len(kinds) == 1 and not kinds.isdisjoint(classes_by_token().values())
        return token_of(kinds.pop()) if is_clear else None

    def result(self) -> Any:
        head, buffers = self._parts[1][1], [storage for storage, _ in self._parts[2:]]
        own = bytes(head)
        for token, name in self._notes.class_names.items():
            own = own.replace(token.encode(), str(self._own_token(name)).encode())
        return unpack_result(own, buffers)
