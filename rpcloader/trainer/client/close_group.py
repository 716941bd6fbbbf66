"""Things that are closed together."""

import weakref
from typing import Protocol


class Closable(Protocol):
    def close(self) -> object: ...


class CloseGroup:
    """Keeps none of them alive. It takes no lock, so a signal handler may close it.

    One that is added after `close()` is closed at once: it was being opened when that came.
    """

    def __init__(self) -> None:
        self._members: set[weakref.ref[Closable]] = set()
        self.is_closed = False

    def add(self, member: Closable) -> None:
        self._members.add(weakref.ref(member, self._members.discard))
        if self.is_closed:
            member.close()

    def close(self) -> None:
        self.is_closed = True
        for reference in self._members.copy():
            if (member := reference()) is not None:
                member.close()
