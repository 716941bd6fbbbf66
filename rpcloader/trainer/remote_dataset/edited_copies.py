"""Notices when the user edits a copy that was read from a handle, which changes nothing remote.

Writing the copy back would not be safe: on the nodes, other attributes may share its parts.
"""

from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from rpcloader.errors import RpcLoaderError
from rpcloader.payload.comparison.checksums import checksum_of
from rpcloader.payload.pickling import pack_result

_IMMUTABLE = (type(None), bool, int, float, complex, str, bytes, range, frozenset, type)
_COPIES_PER_ATTRIBUTE = 4
# A larger copy is too slow to pickle at each use of the handle.
_SMALL_BYTES = 4 << 10


class _Copy(NamedTuple):
    value: Any
    checksum: int | None
    is_small: bool


class EditedCopies:
    """Keeps the latest copies of each attribute, with a checksum from when it was read."""

    def __init__(self) -> None:
        self._copies: dict[str, deque[_Copy]] = {}
        # The attributes whose latest copy has not been looked at since it was read.
        self._unchecked: set[str] = set()
        # The attributes with an edited copy. Loading stays refused until the edit is handed back,
        # so that a program which catches the error can't go on without the edit.
        self._edited: set[str] = set()

    def add(self, name: str, value: Any) -> None:
        if not isinstance(value, _IMMUTABLE):
            copies = self._copies.setdefault(name, deque())
            if len(copies) == _COPIES_PER_ATTRIBUTE and _was_edited(copies.popleft()):
                self._edited.add(name)
            copies.append(_as_it_is_now(value))
            self._unchecked.add(name)

    def forget(self, name: str) -> None:
        """Forgets an attribute that was assigned, which is how an edited copy is handed back."""
        self._copies.pop(name, None)
        self._unchecked.discard(name)
        self._edited.discard(name)

    def forget_given(self, values: Iterable[object]) -> None:
        """Forgets the copies among `values`, which have gone to the nodes as arguments."""
        given = set(map(id, values))
        for name, copies in list(self._copies.items()):
            if any(id(copy.value) in given for copy in copies):
                self.forget(name)

    def forget_reported(self) -> None:
        """Allows loading again, once the user has called `apply` as the error advises."""
        self._edited.clear()

    def check(self, *, thoroughly: bool = False, is_a_read: bool = False) -> None:
        """Raises if a copy was edited.

        Unless `thoroughly` is set, a large copy is looked at only once. The read of an attribute is
        refused only when the edit is first found, so that the user can go on to repair it.
        """
        found = set()
        for name, copies in list(self._copies.items()):
            due = [copy for copy in copies if thoroughly or copy.is_small]
            if name in self._unchecked and not (thoroughly or copies[-1].is_small):
                due.append(copies[-1])
            if any(map(_was_edited, due)):
                found.add(name)
                del self._copies[name]
        self._unchecked.clear()
        self._edited |= found
        if name := min(found if is_a_read else self._edited, default=""):
            raise RpcLoaderError(
                f"a copy of the remote dataset's {name!r} was edited, which does not reach the "
                f"nodes. Assign it back (ds.{name} = ...), or edit it there with "
                f"ds.apply(lambda d: ...). If the edit is only for this process, make it on "
                f"copy.deepcopy(ds.{name})."
            )


def _as_it_is_now(value: Any) -> _Copy:
    try:
        payload = pack_result(value)
    except Exception:  # The user may have put anything into it, which then counts as an edit.
        return _Copy(value, None, is_small=False)
    return _Copy(value, checksum_of(payload), payload.size <= _SMALL_BYTES)


def _was_edited(copy: _Copy) -> bool:
    return _as_it_is_now(copy.value).checksum != copy.checksum
