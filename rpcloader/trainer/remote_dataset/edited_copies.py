"""Notices when the user edits a copy that was read from a handle, which changes nothing remote."""

from collections import deque
from typing import Any

from rpcloader.errors import warn_user
from rpcloader.payload.comparison.checksums import digest_if_possible

_IMMUTABLE = (type(None), bool, int, float, complex, str, bytes, range, frozenset, type)
_COPIES_PER_ATTRIBUTE = 4


class EditedCopies:
    """Keeps the latest copies of each attribute, with a checksum from when it was read."""

    def __init__(self) -> None:
        self._copies: dict[str, deque[tuple[Any, int | None]]] = {}
        self._unchecked: set[str] = set()

    def add(self, name: str, value: Any) -> None:
        if not isinstance(value, _IMMUTABLE):
            copies = self._copies.setdefault(name, deque(maxlen=_COPIES_PER_ATTRIBUTE))
            copies.append((value, digest_if_possible(value)))
            self._unchecked.add(name)

    def forget(self, name: str) -> None:
        """The attribute was assigned, which is the right way to hand an edited copy back."""
        self._copies.pop(name, None)
        self._unchecked.discard(name)

    def check_latest(self) -> None:
        """Cheap enough for every use of the handle: each copy is looked at once."""
        while self._unchecked:
            name = self._unchecked.pop()
            self._check(name, [self._copies[name][-1]])

    def check_all(self) -> None:
        self._unchecked.clear()
        for name, copies in list(self._copies.items()):
            self._check(name, list(copies))

    def _check(self, name: str, copies: list[tuple[Any, int | None]]) -> None:
        if any(digest_if_possible(value) != digest for value, digest in copies):
            self.forget(name)
            warn_user(
                f"a copy of the remote dataset's {name!r} was edited, which does not reach the "
                f"nodes. Assign it back (ds.{name} = ...), or edit it there with "
                f"ds.apply(lambda d: ...)."
            )
