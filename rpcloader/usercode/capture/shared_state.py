"""The trainer's side of the state that forked workers would share with it.

Small values in shared memory follow the trainer, as `payload.shared_memory` describes. Objects that
only processes on the trainer's machine can reach are refused.
"""

import pickle
from collections.abc import Iterable
from functools import partial
from multiprocessing.managers import BaseProxy
from multiprocessing.shared_memory import ShareableList, SharedMemory

from rpcloader.errors import DatasetMismatchError
from rpcloader.introspection.object_graph import data_parts, is_a, walk
from rpcloader.payload import shared_memory
from rpcloader.payload.large_arrays import LargeArrays, checksum_of_items
from rpcloader.payload.pickling import Payload
from rpcloader.payload.shared_memory import SharedPart, ValueChanges

_MAX_DEPTH, _MAX_PARTS = 12, 20_000


class SharedStateError(pickle.PicklingError):
    """An object can't be sent because it is tied to this machine. The text names the remedy."""


def refuse_if_tied_to_machine(part: object) -> None:
    """These objects would pickle, but as the name of something that a node can't open."""
    if is_a(part, BaseProxy):
        raise SharedStateError(
            "it is a proxy for a multiprocessing.Manager, which the nodes can't reach. Use a plain "
            "dict or list, of which each worker then has its own, or keep shared results in files."
        )
    if is_a(part, SharedMemory | ShareableList):
        raise SharedStateError(
            "it is named shared memory, which exists only on the trainer's machine. A dataset that "
            "coordinates its workers through such memory has to stay on torch's DataLoader."
        )


def is_shared_with_forks(value: object, error: Exception) -> bool:
    """Whether a value whose pickling raised `error` has state that a node's own would not share."""
    parts = walk(value, "", partial(data_parts, max_items=64), _MAX_DEPTH, _MAX_PARTS)
    is_shared = shared_memory.SharedMemoryFinder().is_shared
    return isinstance(error, SharedStateError) or any(is_shared(part) for _, part in parts)


def name_shared_parts(payload: Payload, root: object, name: str) -> None:
    """Gives the shared parts of `payload`, which was packed from `root`, names for messages."""
    if payload.shared:
        names = shared_memory.names_by_address(root, name)
        payload.shared = tuple(
            part._replace(name=names.get(part.items.ctypes.data, name or "a part of the dataset"))
            for part in payload.shared
        )


class SharedValues:
    """The arrays in shared memory that one version of a dataset has brought to the nodes."""

    def __init__(self, parts: Iterable[SharedPart]) -> None:
        latest = {part.key: part for part in parts}
        followed = shared_memory.followed_among({key: p.items for key, p in latest.items()})
        self.followed = [latest.pop(key) for key in followed]
        self._large = list(latest.values())
        self._watched = LargeArrays(
            ((part.items, part.checksum) for part in self._large),
            (part.tensor for part in self._large),
        )

    def changed(self) -> bytes:
        """Returns the values that differ from those that were sent, as a request carries them."""
        self.refuse_large_changes(now=False)
        parts = (part for part in self.followed if checksum_of_items(part.items) != part.checksum)
        values = {part.key: part.items.tobytes() for part in parts}
        return pickle.dumps(values) if values else b""

    def refuse_large_changes(self, now: bool = True) -> None:
        if (changed := self._watched.first_changed(now)) is not None:
            name = next(part.name for part in self._large if part.items is changed)
            raise DatasetMismatchError(
                f"{name} is in shared memory and has changed since it was sent, but it is too "
                "large to follow the trainer, so the nodes' copies are stale. Change it only "
                "between epochs, or have the sampler pass the new value with each index. If a "
                "RemoteDataset was built from it, build that again."
            )

    def followed_in(self, parts: Iterable[SharedPart]) -> list[SharedPart]:
        keys = {part.key for part in self.followed}
        return [part for part in parts if part.key in keys]

    def make_private(self) -> None:
        """Keeps what a fork of the trainer writes to these arrays from reaching the trainer."""
        for part in (*self.followed, *self._large):
            shared_memory.make_private(part.items)

    def __bool__(self) -> bool:
        return bool(self.followed or self._large)


class ValueLog:
    """The shared values that each position of a pass was requested with, so that a retry agrees."""

    def __init__(self) -> None:
        self._changes: list[tuple[int, bytes]] = []
        # The positions before this one have their values already.
        self.settled_until = 0

    @property
    def changes(self) -> ValueChanges:
        return tuple(self._changes)

    def at(self, position: int) -> bytes:
        return shared_memory.values_at(self._changes, position)

    @property
    def last_change(self) -> int:
        """The position of the latest change, or 0 if all positions have the same values."""
        return self._changes[-1][0] if self._changes else 0

    def note(self, position: int, values: bytes) -> None:
        """Gives `values` to this position and to later ones, and at first to earlier ones too."""
        if values != self.at(position):
            self._changes.append((position if self.settled_until else 0, values))
        self.settled_until = position + 1

    def for_request(self, position: int, shared: SharedValues) -> bytes:
        """Returns the values of the position's first request, which may be this one."""
        if shared and position >= self.settled_until:
            self.note(position, shared.changed())
        return self.at(position)
