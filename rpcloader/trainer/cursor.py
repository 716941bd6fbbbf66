"""How far one stream has been delivered, and the ways to get a new process to that point."""

import base64
from dataclasses import dataclass, fields
from typing import Any

from rpcloader.wire.digests import extend_chain
from rpcloader.wire.messages import Mark
from rpcloader.wire.requests import Seek

_OPAQUE = ("state", "previous_state", "carry")


@dataclass
class Cursor:
    delivered: int = 0
    ended: bool = False
    # Digests: of all delivered batches, of all but the last, of the first, and of the next.
    chain: int = 0
    previous_chain: int = 0
    first_digest: int | None = None
    next_digest: int | None = None
    # The dataset's own state after the last delivered batch, and before it.
    state: bytes | None = None
    previous_state: bytes | None = None
    # What earlier passes left in the stream's process; once it has ended, this pass as well.
    carry: bytes | None = None
    reseed: int | None = None

    def advance(self, mark: Mark) -> None:
        if not self.delivered:
            self.first_digest = mark.digest
        self.previous_chain, self.chain = self.chain, extend_chain(self.chain, mark.digest)
        self.previous_state, self.state = self.state, mark.state
        self.next_digest = None
        self.delivered += 1

    def ways_back(self) -> list[Seek]:
        """Best first. A dataset's own state is checked too: many omit their shuffle buffer."""
        if not self.delivered:
            return [Seek()]
        chain, ways = self.chain, []
        if self.state and self.next_digest is not None:
            ways.append(Seek(self.state, 0, chain, chain, next_digest=self.next_digest))
        elif self.previous_state:
            ways.append(Seek(self.previous_state, 1, self.previous_chain, chain))
        ways.append(Seek(None, self.delivered, 0, chain, self.first_digest))
        if self.state:
            ways.append(Seek(self.state))
        return ways

    def to_plain(self) -> dict[str, Any]:
        plain = {field.name: getattr(self, field.name) for field in fields(self)}
        return plain | {n: base64.b64encode(plain[n]).decode() for n in _OPAQUE if plain[n]}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Cursor":
        decoded: dict[str, Any] = {n: base64.b64decode(plain[n]) for n in _OPAQUE if plain[n]}
        return cls(**(plain | decoded))
