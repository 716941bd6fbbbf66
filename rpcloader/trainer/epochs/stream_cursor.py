"""How far each stream has been delivered, and the ways to get a new reader to that point."""

import base64
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any

import msgspec

from rpcloader.net.messages import InlinePayload, StreamReport
from rpcloader.payload.comparison.checksums import extend_chain
from rpcloader.payload.requests import AbandonedPass, Seek
from rpcloader.stored_names import stable_name, with_renamed_fields
from rpcloader.trainer.epochs.position import Bookmark, Position
from rpcloader.usercode.capture.shared_state import ValueLog

_OPAQUE = ("state", "previous_state", "carry")
_NOT_SAVED = ("is_loaded", "anchor")
# Passes are not pickled, since the trainer must be able to load a stranger's checkpoint safely.
_encode = msgspec.msgpack.encode
_decode_passes = msgspec.msgpack.Decoder(tuple[AbandonedPass, ...]).decode


@stable_name
@dataclass(frozen=True)
class StreamPlan:
    """A loader's options as they stood when the epoch started."""

    # This is torch's num_workers, so 0 means one stream outside any worker.
    streams: int
    base_seed: int
    depth: int
    # If set, only this one stream is read.
    only: int | None = None
    shared_seed: int | None = None
    # Whether the next epoch goes on in the same processes.
    continued: bool = False
    in_order: bool = True
    timeout_s: float = 0
    # The number of the loader's epoch.
    number: int = 0
    # Whether the user vouches for the dataset's `state_dict`.
    trusts_state: bool = False
    # How far torch's workers would read ahead, and so how late they may see a shared value change.
    torch_depth: int | None = None

    @property
    def count(self) -> int:
        return max(1, self.streams) if self.only is None else 1

    @property
    def stride(self) -> int:
        """The distance, in a map-style epoch, from one batch of a worker to its next."""
        return max(1, self.streams)

    @property
    def seed_of_all(self) -> int:
        """The seed that all streams have in common."""
        return self.base_seed if self.shared_seed is None else self.shared_seed

    def stream_at(self, index: int) -> int:
        """Returns torch's worker id for the stream with that index among those that are read."""
        return index if self.only is None else self.only


@stable_name
@dataclass(frozen=True)
class StreamCursor:
    """How far a stream has been delivered, and what a new reader needs to get there."""

    delivered: int = 0
    ended: bool = False
    # Checksums: of all delivered batches, of all but the last, of the first, and of the next.
    chain: int = 0
    previous_chain: int = 0
    first_digest: int | None = None
    next_digest: int | None = None
    # The dataset's own state after the last delivered batch, and before it.
    state: bytes | None = None
    previous_state: bytes | None = None
    # What earlier passes left in the stream's process. Once the stream has ended, this pass too.
    persistent_state: bytes | None = None
    reseed: int | None = None
    # The passes that were left early since `persistent_state` was recorded.
    abandoned: tuple[AbandonedPass, ...] = ()
    # How many of the first batches `chain` leaves out, as the checkpoint was another rank's.
    unchecked: int = 0
    # The last two fields are not saved. Whether no reader has got here since a checkpoint's load.
    is_loaded: bool = False
    # If the reader started from a state of the dataset's: that state, its position and its chain.
    anchor: tuple[bytes, int, int] | None = None

    __setstate__ = with_renamed_fields(carry="persistent_state")

    def changed(self, **values: Any) -> "StreamCursor":
        """Does what `dataclasses.replace` does, which is too slow to call for every batch."""
        cursor = object.__new__(StreamCursor)
        vars(cursor).update(vars(self), **values)
        return cursor

    def before(self, report: StreamReport) -> "StreamCursor":
        """Returns the cursor with what the next read has shown, which is not yet delivered."""
        next_digest = None if report.ended else report.digest
        if kept := report.persistent_at_end or report.persistent_at_start:
            return self.changed(next_digest=next_digest, persistent_state=kept, abandoned=())
        return self.changed(next_digest=next_digest)

    def after(self, report: StreamReport) -> "StreamCursor":
        return self.changed(
            delivered=self.delivered + 1,
            first_digest=self.first_digest if self.delivered else report.digest,
            chain=extend_chain(self.chain, report.digest),
            previous_chain=self.chain,
            state=report.state,
            previous_state=self.state,
            next_digest=None,
        )

    def seeks(self, trusts_state: bool) -> list[Seek]:
        """Returns the ways for a new reader to get here, best first.

        A state may leave out samples that the dataset is holding back, as in a shuffle buffer, and
        no check of the next batch can rule that out. So a state is used only if the user has
        vouched for it, or has loaded it. Otherwise the delivered batches are made again and
        compared.
        """
        if not self.delivered:
            return [Seek(self.state)]  # Only torchdata's checkpoints have a state this early.
        chain = self.chain
        replay = Seek(None, self.delivered, 0, chain, self.first_digest, unchecked=self.unchecked)
        if self.state and (trusts_state or self.is_loaded):
            seeks = [replay, Seek(self.state)]
            if self.next_digest is not None:
                seeks.insert(0, Seek(self.state, 0, chain, chain, next_digest=self.next_digest))
            elif self.previous_state:
                seeks.insert(0, Seek(self.previous_state, 1, self.previous_chain, chain))
            return seeks
        if self.anchor:
            state, position, chain_before = self.anchor
            skip, next_digest = self.delivered - position, self.next_digest
            return [Seek(state, skip, chain_before, chain, next_digest=next_digest), replay]
        return [replay]

    def reached_by(self, seek: Seek) -> "StreamCursor":
        """Returns the cursor of a new reader that has found its way here by `seek`."""
        is_bare_state = seek == Seek(seek.state)
        chain = self.chain if is_bare_state else seek.chain_before
        anchor = (seek.state, self.delivered - seek.skip, chain) if seek.state else None
        return self.changed(anchor=anchor, is_loaded=False)

    def save(self) -> dict[str, Any]:
        saved = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in _NOT_SAVED}
        saved["carry"] = saved.pop("persistent_state")  # Checkpoints have its earlier name.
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


@stable_name
@dataclass
class BatchFeed:
    """The requests of a map-style epoch's batches, as far as they have been drawn."""

    batches: list[InlinePayload] = field(default_factory=list)
    is_complete: bool = False


@stable_name
class StreamProgress:
    """An epoch's streams, without their readers. It outlives the epoch, for checkpoints."""

    def __init__(
        self,
        plan: StreamPlan,
        cursors: Iterable[StreamCursor],
        turn: int = 0,
        feed: BatchFeed | None = None,
    ) -> None:
        """An iterable dataset has no `feed`."""
        self.plan, self.feed = plan, feed
        self.bookmark = Bookmark()
        self.bookmark.reset(Position(cursors=tuple(cursors), turn=turn))
        # Whether any worker has been asked to read.
        self.has_begun = False
        # For each stream, the values in shared memory that its reads were requested with. They
        # are not pickled, as their keys hold in one process only.
        self.shared: dict[int, ValueLog] = defaultdict(ValueLog)

    def __getstate__(self) -> dict[str, Any]:
        state = {"plan": self.plan, "feed": self.feed, "has_begun": self.has_begun}
        return state | {"cursors": list(self.cursors), "turn": self.bookmark.now.turn}

    def __setstate__(self, state: dict[str, Any]) -> None:
        opened = StreamProgress(state["plan"], state["cursors"], state["turn"], state.get("feed"))
        vars(self).update(vars(opened), has_begun=state.get("has_begun", False))

    @property
    def cursors(self) -> tuple[StreamCursor, ...]:
        return self.bookmark.now.cursors

    @property
    def delivered(self) -> int:
        return sum(cursor.delivered for cursor in self.cursors)

    def abandoned_passes(self, index: int) -> tuple[AbandonedPass, ...]:
        """Returns the passes between that stream's `persistent_state` and the next epoch."""
        cursor, plan = self.cursors[index], self.plan
        if cursor.ended or not (self.has_begun or self.delivered):
            return cursor.abandoned
        reads = cursor.delivered + plan.depth
        this = AbandonedPass(plan.number, cursor.reseed, plan.seed_of_all, reads)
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
