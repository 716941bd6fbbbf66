"""How far each stream has been delivered, and the ways to get a new worker to that point."""

import base64
from collections import defaultdict
from dataclasses import dataclass, field, fields
from typing import Any

import msgspec

from rpcloader.net.messages import InlinePayload, StreamReport
from rpcloader.payload.comparison.checksums import extend_chain
from rpcloader.payload.requests import AbandonedPass, Seek
from rpcloader.stored_names import with_renamed_fields
from rpcloader.usercode.capture.shared_state import ValueLog

_OPAQUE = ("state", "previous_state", "carry")
_NOT_SAVED = ("is_loaded", "anchor")
# Not pickle, since the trainer must be able to load a stranger's checkpoint safely.
_encode = msgspec.msgpack.encode
_decode_passes = msgspec.msgpack.Decoder(tuple[AbandonedPass, ...]).decode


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
    # Counts the loader's epochs.
    number: int = 0
    # Whether the user vouches for the dataset's `state_dict`.
    trusts_state: bool = False
    # How far torch's workers would read ahead, and so how late they may see a shared value change.
    torch_depth: int | None = None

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
    # The passes that were left early since `persistent_state` was recorded.
    abandoned: tuple[AbandonedPass, ...] = ()
    # How many of the first batches `chain` leaves out, as the checkpoint was another rank's.
    unchecked: int = 0
    # The rest is in no checkpoint. Whether it comes from one, and has given no batch since.
    is_loaded: bool = False
    # If its worker started from a state of the dataset's: that state, its position and its chain.
    anchor: tuple[bytes, int, int] | None = None

    __setstate__ = with_renamed_fields(carry="persistent_state")

    def advance(self, stream_report: StreamReport) -> None:
        if not self.delivered:
            self.first_digest = stream_report.digest
        self.previous_chain, self.chain = self.chain, extend_chain(self.chain, stream_report.digest)
        self.previous_state, self.state = self.state, stream_report.state
        self.next_digest = None
        self.delivered += 1

    def recovery_plans(self, trusts_state: bool) -> list[Seek]:
        """Best first.

        A state may leave out samples that the dataset is holding back, as in a shuffle buffer, and
        no check of the next batch can rule that out. So it is used only if the user has vouched
        for it, or has loaded it. Otherwise the delivered batches are made again and compared.
        """
        if not self.delivered:
            return [Seek(self.state)]  # Only torchdata's checkpoints have a state this early.
        chain = self.chain
        replay = Seek(None, self.delivered, 0, chain, self.first_digest, unchecked=self.unchecked)
        if self.state and (trusts_state or self.is_loaded):
            plans = [replay, Seek(self.state)]
            if self.next_digest is not None:
                plans.insert(0, Seek(self.state, 0, chain, chain, next_digest=self.next_digest))
            elif self.previous_state:
                plans.insert(0, Seek(self.previous_state, 1, self.previous_chain, chain))
            return plans
        if self.anchor:
            state, position, chain_before = self.anchor
            skip, next_digest = self.delivered - position, self.next_digest
            return [Seek(state, skip, chain_before, chain, next_digest=next_digest), replay]
        return [replay]

    def note_arrival(self, seek: Seek) -> None:
        """A new worker has found its way here by `seek`."""
        is_bare_state = seek == Seek(seek.state)
        chain = self.chain if is_bare_state else seek.chain_before
        self.anchor = (seek.state, self.delivered - seek.skip, chain) if seek.state else None
        self.is_loaded = False

    def save(self) -> dict[str, Any]:
        saved = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in _NOT_SAVED}
        saved["carry"] = saved.pop("persistent_state")  # Its name in checkpoints.
        saved["abandoned"] = _as_text(_encode(self.abandoned))
        return saved | {name: _as_text(saved[name]) for name in _OPAQUE if saved[name]}

    @classmethod
    def load(cls, saved: dict[str, Any]) -> "StreamCursor":
        decoded: dict[str, Any] = {n: base64.b64decode(saved[n]) for n in _OPAQUE if saved[n]}
        if "abandoned" in saved:
            decoded["abandoned"] = _decode_passes(base64.b64decode(saved["abandoned"]))
        values = saved | decoded
        return cls(persistent_state=values.pop("carry"), is_loaded=True, **values)


def _as_text(data: bytes) -> str:
    return base64.b64encode(data).decode()


@dataclass
class BatchFeed:
    """For a map-style dataset: the requests of the epoch's batches, as far as they are drawn."""

    batches: list[InlinePayload] = field(default_factory=list)
    is_complete: bool = False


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
    # None for an iterable dataset.
    feed: BatchFeed | None = None
    # Whether any worker has been asked to read.
    has_begun: bool = False
    # For each stream, the values in shared memory that its reads were requested with.
    shared: dict[int, ValueLog] = field(default_factory=lambda: defaultdict(ValueLog))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "shared"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, shared=defaultdict(ValueLog))  # Its keys hold in one process only.

    def before_last(self) -> "StreamProgress":
        if self.undo is None:
            return self
        index, cursor, turn = self.undo
        cursors = [*self.cursors[:index], cursor, *self.cursors[index + 1 :]]
        return StreamProgress(
            self.plan, cursors, turn, feed=self.feed, has_begun=self.has_begun, shared=self.shared
        )

    @property
    def delivered(self) -> int:
        return sum(cursor.delivered for cursor in self.cursors)

    def abandoned_passes(self, index: int) -> tuple[AbandonedPass, ...]:
        """What lies between that stream's `persistent_state` and the start of the next pass."""
        cursor, plan = self.cursors[index], self.plan
        if cursor.ended or not (self.has_begun or self.delivered):
            return cursor.abandoned
        reads = cursor.delivered + plan.depth
        shared_seed = plan.base_seed if plan.shared_seed is None else plan.shared_seed
        this = AbandonedPass(plan.number, cursor.reseed, shared_seed, reads)
        this = this._replace(shared_changes=self.shared[index].changes)
        if self.feed:
            batches = tuple(self.feed.batches[index :: plan.count][:reads])
            this = this._replace(reads=len(batches), batches=batches)
        elif cursor.state and (plan.trusts_state or cursor.is_loaded):
            this = this._replace(state=cursor.state, reads_before_state=cursor.delivered)
        return (*cursor.abandoned, this)

    @property
    def finished(self) -> bool:
        return all(cursor.ended for cursor in self.cursors)
