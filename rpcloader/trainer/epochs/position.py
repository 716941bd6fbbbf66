"""What an epoch has delivered, kept so that Ctrl-C and signal handlers can't find it half changed.

A Position is immutable, and delivering a batch replaces it with one assignment. A checkpoint, even
one from a signal handler, therefore sees the batch as wholly delivered or not at all. If Ctrl-C
comes before `next()` has returned the batch, the iterator puts the earlier Position back.

All other work of an epoch, such as its tasks and its streams' processes, can be started again from
the Position. So none of it is ever undone. Its owner sets an `is_torn` flag for the duration of a
change, and if it finds that flag still set later, it drops the work and starts again.

Two things are beyond repair. A sampler that was interrupted can't go on, so EpochIndices raises.
And a batch counts as delivered if the interrupt comes just after `next()` has returned it.
"""

from typing import TYPE_CHECKING, NamedTuple

from rpcloader.trainer.epochs.checkpoint_format import Skipped

if TYPE_CHECKING:
    from rpcloader.trainer.epochs.stream_cursor import StreamCursor


class Position(NamedTuple):
    """The batches of one epoch that have reached the training loop."""

    # Every batch below `delivered` has. With `in_order=False`, so has batch `delivered + n` for
    # each bit n of `ahead`. A set would be slow to copy while one late batch lets thousands pass.
    delivered: int = 0
    ahead: int = 0
    # The samples that `skip_errors` left out of those batches.
    skipped: tuple[Skipped, ...] = ()
    # Where each stream stands, and which of them gives the next batch.
    cursors: tuple["StreamCursor", ...] = ()
    turn: int = 0

    @property
    def total(self) -> int:
        return self.delivered + self.ahead.bit_count()

    @property
    def batches_ahead(self) -> list[int]:
        return [self.delivered + n for n in range(self.ahead.bit_length()) if self.ahead >> n & 1]

    def has_delivered(self, batch: int) -> bool:
        return batch < self.delivered or bool(self.ahead >> (batch - self.delivered) & 1)

    def after_batch(self, batch: int, skipped: tuple[Skipped, ...] = ()) -> "Position":
        if batch == self.delivered and not self.ahead:
            return Position(batch + 1, 0, self.skipped + skipped, self.cursors, self.turn)
        bits = self.ahead | 1 << (batch - self.delivered)
        gapless = (~bits & (bits + 1)).bit_length() - 1  # The place of the lowest bit that is 0.
        delivered, ahead = self.delivered + gapless, bits >> gapless
        return Position(delivered, ahead, self.skipped + skipped, self.cursors, self.turn)

    def after_read(self, stream: int, cursor: "StreamCursor") -> "Position":
        """Returns the position once that stream has given a batch, which took it to `cursor`."""
        cursors = (*self.cursors[:stream], cursor, *self.cursors[stream + 1 :])
        return Position(self.delivered + 1, 0, self.skipped, cursors, (stream + 1) % len(cursors))

    def with_cursor(self, stream: int, cursor: "StreamCursor") -> "Position":
        cursors = (*self.cursors[:stream], cursor, *self.cursors[stream + 1 :])
        return Position(self.delivered, self.ahead, self.skipped, cursors, self.turn)


class Bookmark:
    """Holds an epoch's Position. It outlives the epoch, for a checkpoint after a `break`."""

    def __init__(self) -> None:
        self.now = self.previous = Position()

    def deliver(self, position: Position) -> None:
        self.previous, self.now = self.now, position

    def reset(self, position: Position) -> None:
        self.previous = self.now = position

    def before_last_batch(self) -> Position:
        """Returns the position without the last batch, for a loop that has not trained on it."""
        now, previous = self.now, self.previous
        if now.total == previous.total or not now.cursors:
            return previous
        # The other streams' cursors stay, as they may have learnt since what comes next.
        stream = (now.turn - 1) % len(now.cursors)
        return previous._replace(cursors=now.with_cursor(stream, previous.cursors[stream]).cursors)
