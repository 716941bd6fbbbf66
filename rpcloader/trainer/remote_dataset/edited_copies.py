"""Notices when the user edits a copy that was read from a handle, which changes nothing remote.

Writing the copy back would not be safe: on the nodes, other attributes may share its parts.
"""

from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from rpcloader.errors import RpcLoaderError
from rpcloader.payload.comparison.checksums import checksum_if_possible

_IMMUTABLE = (type(None), bool, int, float, complex, str, bytes, range, frozenset, type)
_COPIES_PER_ATTRIBUTE = 4
# A larger copy is too slow to pickle at each use of the handle.
_SMALL_BYTES = 4 << 10


class _Copy(NamedTuple):
    value: Any
    digest: int | None
    is_small: bool


class EditedCopies:
    """Keeps the latest copies of each attribute, with a checksum from when it was read."""

    def __init__(self) -> None:
        self._copies: dict[str, deque[_Copy]] = {}
        # The attributes whose latest copy has not been looked at since it was read.
        self._unchecked: set[str] = set()
        # Loading stays refused, so that whoever catches the error can't go on without the edit.
        self._edited: set[str] = set()

    def add(self, name: str, value: Any) -> None:
        if not isinstance(value, _IMMUTABLE):
            copies = self._copies.setdefault(name, deque())
            if len(copies) == _COPIES_PER_ATTRIBUTE and _was_edited(copies.popleft()):
                self._edited.add(name)
            is_small = checksum_if_possible(value, _SMALL_BYTES) is not None
            copies.append(_Copy(value, checksum_if_possible(value), is_small))
            self._unchecked.add(name)

    def forget(self, name: str) -> None:
        """The attribute was assigned, which is the right way to hand an edited copy back."""
        self._copies.pop(name, None)
        self._unchecked.discard(name)
        self._edited.discard(name)

    def forget_given(self, values: Iterable[object]) -> None:
        """Copies among `values` have gone to the nodes, as the arguments of a change."""
        given = set(map(id, values))
        for name, copies in list(self._copies.items()):
            if any(id(copy.value) in given for copy in copies):
                self.forget(name)

    def forget_reported(self) -> None:
        """The user has called `apply`, as the error advises."""
        self._edited.clear()

    def check(self, *, thoroughly: bool = False, is_a_read: bool = False) -> None:
        """Unless `thoroughly`, a large copy is looked at once. A read is refused only once."""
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


def _was_edited(copy: _Copy) -> bool:
    return checksum_if_possible(copy.value) != copy.digest
