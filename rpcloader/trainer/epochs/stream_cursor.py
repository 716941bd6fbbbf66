"""How far each stream has been delivered, and the ways to get a new worker to that point."""

import base64
from dataclasses import dataclass, fields
from typing import Any

from rpcloader.net.messages import StreamReport
from rpcloader.payload.comparison.checksums import extend_chain
from rpcloader.payload.requests import Seek
from rpcloader.stored_names import with_renamed_fields

_OPAQUE = ("state", "previous_state", "carry")


@dataclass(frozen=True)
class StreamPlan:
    """A loader's options as they stood when the epoch started."""

    # As torch's num_workers: 0 is one stream outside any worker.
    streams: int
    base_seed: int
    depth: int
    # Read this one stream of them, not all.
    only: int | None = None
    shared_seed: int | None = None
    # Whether the next epoch goes on in the same processes.
    continued: bool = False
    in_order: bool = True
    timeout_s: float = 0

    @property
    def count(self) -> int:
        return max(1, self.streams) if self.only is None else 1


@dataclass
class StreamCursor:
    """How far a stream has been read. It moves only when a batch is delivered."""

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
    persistent_state: bytes | None = None
    reseed: int | None = None

    __setstate__ = with_renamed_fields(carry="persistent_state")

    def advance(self, stream_report: StreamReport) -> None:
        if not self.delivered:
            self.first_digest = stream_report.digest
        self.previous_chain, self.chain = self.chain, extend_chain(self.chain, stream_report.digest)
        self.previous_state, self.state = self.state, stream_report.state
        self.next_digest = None
        self.delivered += 1

    def recovery_plans(self) -> list[Seek]:
        """Best first. A dataset's own state is checked too: many omit their shuffle buffer."""
        if not self.delivered:
            return [Seek()]
        chain, plans = self.chain, []
        if self.state and self.next_digest is not None:
            plans.append(Seek(self.state, 0, chain, chain, next_digest=self.next_digest))
        elif self.previous_state:
            plans.append(Seek(self.previous_state, 1, self.previous_chain, chain))
        plans.append(Seek(None, self.delivered, 0, chain, self.first_digest))
        if self.state:
            plans.append(Seek(self.state))
        return plans

    def to_plain(self) -> dict[str, Any]:
        plain = {field.name: getattr(self, field.name) for field in fields(self)}
        plain["carry"] = plain.pop("persistent_state")  # Its name in checkpoints.
        return plain | {n: base64.b64encode(plain[n]).decode() for n in _OPAQUE if plain[n]}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "StreamCursor":
        decoded: dict[str, Any] = {n: base64.b64decode(plain[n]) for n in _OPAQUE if plain[n]}
        values = plain | decoded
        return cls(persistent_state=values.pop("carry"), **values)


@dataclass
class StreamProgress:
    """All streams' cursors. It outlives the epoch, for checkpoints."""

    plan: StreamPlan
    cursors: list[StreamCursor]
    turn: int = 0
    # The stream of the last delivered batch, and its cursor and the turn before that.
    undo: tuple[int, StreamCursor, int] | None = None
    # That batch is only half counted, as a signal handler may find it.
    is_committing: bool = False

    @classmethod
    def fresh(cls, plan: StreamPlan) -> "StreamProgress":
        return cls(plan, [StreamCursor() for _ in range(plan.count)])

    def before_last(self) -> "StreamProgress":
        if self.undo is None:
            return self
        index, cursor, turn = self.undo
        return StreamProgress(
            self.plan, [*self.cursors[:index], cursor, *self.cursors[index + 1 :]], turn
        )

    @property
    def finished(self) -> bool:
        return all(cursor.ended for cursor in self.cursors)
