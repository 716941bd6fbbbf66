"""Draws an epoch's indices, and remembers enough to draw them again in another process.

A resumed epoch replays its sampler, which loads no samples: from the generators' states at the
epoch's start, or from a stateful sampler's latest snapshot. A checksum proves the replay right.
At another world size or batch size, a Deal takes the sampler's place for the rest of the epoch.
"""

import copy
import zlib
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import msgspec

from rpcloader.errors import RpcLoaderError
from rpcloader.payload.pickling import Payload
from rpcloader.torch_compat.lengths import length_of
from rpcloader.torch_compat.seeding import changed_generators
from rpcloader.trainer.epochs import rng_states
from rpcloader.trainer.epochs.checkpoint_format import Dealer, Draws
from rpcloader.trainer.epochs.dealing import Deal, Places
from rpcloader.trainer.epochs.position import Bookmark, Position
from rpcloader.trainer.epochs.rng_states import States
from rpcloader.trainer.epochs.sampling import Samplers, Seeding, open_snapshot

# Larger sampler states are snapshotted less often, to cost about this much a batch.
_SNAPSHOT_BYTES_PER_BATCH = 16 << 10
# A function that turns a position, its indices and their places into a request.
Keep = Callable[[int, Any, Sequence[int] | None], Payload]


def _discard(position: int, indices: Any, places: Sequence[int] | None) -> Payload:
    return Payload(b"")


def _comparable(key: Any) -> Any:
    return key.tolist() if hasattr(type(key), "tolist") else type(key).__name__


_encode_indices = msgspec.msgpack.Encoder(enc_hook=_comparable, order="deterministic").encode


def _checksum(indices: Any) -> int:
    try:
        return zlib.crc32(_encode_indices(indices))
    except (TypeError, OverflowError, UnicodeError):
        return 0  # Such keys can't be checked, but they can be loaded.


def checksum_of(batches: Iterable[Any]) -> int:
    """Returns the checksum that a checkpoint holds for these batches of indices."""
    return zlib.crc32(array("I", map(_checksum, batches)).tobytes())


class EpochIndices:
    """One epoch's indices. It outlives the epoch's iterator, for `state_dict()` after a break."""

    def __init__(
        self,
        samplers: Samplers,
        seeding: Seeding = "batch",
        places: Places | None = None,
        deal: Deal | None = None,
    ) -> None:
        """`places` are for `seeding="sample"`. A `deal` replaces the samplers."""
        self.samplers, self._places, self.deal = samplers, places, deal
        # The epoch replaces "auto" with its choice before it delivers the first batch.
        self.seeding = seeding
        # The keys that the batches' seeds are made from, once known. See generator_keys.py.
        self.generator_keys: dict[str, int] | None = None
        # Whether the loop has asked for a batch. The first draws may come before that.
        self.is_read = False
        self.drawn = 0
        self.exhausted = False
        # What the sampler raised, to be raised in turn once the batches before it are out.
        self.error: Exception | None = None
        # Whether Ctrl-C came while the sampler was being drawn from, leaving its place unknown.
        self.is_torn = False
        self.bookmark = Bookmark()
        self.used_generators: set[str] = set()
        # Whether the sampler has advanced its own `epoch`, so that no loop needs to.
        self.counts_epochs = False
        self.iterator: Iterator[Any] = iter(())
        self._at_iter: States = {}
        self._at_first_draw: States = {}
        self._sampler_epoch: int | None = None
        self._snapshots: deque[tuple[int, bytes]] = deque()
        self._snapshot_at_start: bytes | None = None
        self._checksums, self._checksums_from = array("I"), 0
        # How many places the rank had used before each position, from `_checksums_from` on.
        self._places_before = array("Q", [0])

    def start(self) -> None:
        self._at_iter = self.samplers.generators.states()
        self._snapshots = deque()
        if self.deal is None:
            self._take_snapshot()
        self._snapshot_at_start = self._snapshots[0][1] if self._snapshots else None
        epoch = self.samplers.epoch
        self.iterator = iter(self.deal) if self.deal else self.samplers.start_pass()
        self.counts_epochs |= self.samplers.epoch != epoch
        self.used_generators |= self._used_since(self._at_iter)

    def length(self) -> int | None:
        return self.deal.end if self.deal else length_of(self.samplers.outermost)

    def _take_snapshot(self) -> None:
        if snapshot := self.samplers.snapshot():
            self._snapshots.append((self.drawn, snapshot))
        # A checkpoint needs the latest snapshot from before its position, which may be one back.
        while (
            len(self._snapshots) > 1 and self._snapshots[1][0] <= self.bookmark.previous.delivered
        ):
            self._snapshots.popleft()

    def _used_since(self, before: States) -> set[str]:
        return changed_generators(before, self.samplers.generators.states())

    @contextmanager
    def first_draws(self) -> Iterator[None]:
        self._at_first_draw = self.samplers.generators.states()
        self._sampler_epoch = self.samplers.epoch
        # Ctrl-C may come before it is known which generators are used, so until then all are.
        known, self.used_generators = self.used_generators, set(self._at_first_draw)
        try:
            yield
        finally:
            self.used_generators = known | self._used_since(self._at_first_draw)

    def draw(self, keep: Keep, into: dict[int, Payload]) -> None:
        """Adds the next position's request, or marks the sampler as exhausted."""
        if self.is_torn:
            raise RpcLoaderError(
                "the sampler was interrupted and can't go on. Start a new epoch, or resume this "
                "one: loader.load_state_dict(loader.state_dict())."
            )
        self.is_torn = True  # After Ctrl-C, a sampler's generator would seem to have ended.
        if self._snapshots:
            # A snapshot from just before the draw holds all that training has told the sampler.
            position, snapshot = self._snapshots[-1]
            earned_bytes = (self.drawn - position) * _SNAPSHOT_BYTES_PER_BATCH
            if earned_bytes >= (len(snapshot) if position else 1):
                self._take_snapshot()
        try:
            indices = next(self.iterator)
            if isinstance(indices, Iterator):
                indices = list(indices)
            places = self._places.of(indices, self._places_before[-1]) if self._places else None
            # The indices are packed at once, as a sampler may refill the same list or array.
            into[self.drawn] = keep(self.drawn, indices, places)
        except Exception as error:
            self.stop()
            self.counts_epochs |= self.samplers.epoch != self._sampler_epoch
            self.exhausted, self.error = True, None if isinstance(error, StopIteration) else error
        else:
            self._checksums.append(_checksum(indices))
            self._places_before.append(self._places_before[-1] + len(places or ()))
            self.drawn += 1
        self.is_torn = False

    def stop(self) -> None:
        self.iterator = iter(())

    @property
    def delivered(self) -> int:
        """The first batch that has not been delivered."""
        return self.bookmark.now.delivered

    def is_finished_at(self, position: Position) -> bool:
        return self.exhausted and position.delivered >= self.drawn

    def _checksum_between(self, first: int, position: Position) -> int:
        # At least one batch is included, or a state with none delivered would pass unchecked.
        end, offset = max(1, position.delivered + position.ahead.bit_length()), self._checksums_from
        return zlib.crc32(self._checksums[first - offset : end - offset].tobytes())

    def _checksum_at(self, batch: int) -> int | None:
        return self._checksums[batch - self._checksums_from] if batch < self.drawn else None

    def save(self, position: Position, dealer: Dealer) -> Draws:
        delivered, keys = position.delivered, self.generator_keys
        first, snapshot = self._replay_point(delivered)
        return {
            "delivered": delivered,
            "ahead": position.batches_ahead,
            "skipped": copy.deepcopy(list(position.skipped)),
            "drawn": self.drawn + self.exhausted,
            "seeding": self.seeding,
            "generator_keys": None if keys is None else sorted(keys.items()),
            "dealer": dealer,
            "deal": asdict(self.deal) if self.deal else None,
            "replay_from": first,
            "samplers": open_snapshot(snapshot),
            "places_before": self._places_before[first - self._checksums_from] if snapshot else 0,
            "sampler_epoch": self._sampler_epoch,
            "at_iter": rng_states.only(self._at_iter, self.used_generators),
            "at_first_draw": rng_states.only(self._at_first_draw, self.used_generators),
            "checksum": self._checksum_between(first, position),
            # A snapshot from after the last delivered batch leaves only the next one to check.
            "next_checksum": self._checksum_at(delivered) if first == delivered else None,
        }

    def _replay_point(self, delivered: int) -> tuple[int, bytes | None]:
        """Returns the batch that a resumed run draws again from, and the samplers' state there."""
        if self.seeding == "worker":  # Each worker makes all of its batches again.
            return 0, self._snapshot_at_start
        usable = [entry for entry in self._snapshots if entry[0] <= delivered]
        if not usable:
            return self.deal.first_position if self.deal else 0, None
        # A sampler that reacts to training may have changed since it was last drawn from.
        is_level = self.drawn == delivered and not (self.exhausted or self.is_torn)
        latest = self.samplers.snapshot() if is_level else None
        return (self.drawn, latest) if latest else usable[-1]

    def replay(self, saved: Draws, keep: Keep) -> dict[int, Payload]:
        """Draws as far as the saved run had, and returns the requests that are still needed."""
        samplers = self.samplers
        self._match_epoch(saved["sampler_epoch"])
        position = self.bookmark.now._replace(
            delivered=saved["delivered"],
            ahead=sum(1 << (batch - saved["delivered"]) for batch in saved["ahead"]),
            skipped=tuple(copy.deepcopy(saved["skipped"])),
        )
        self.bookmark.reset(position)
        self.drawn = self._checksums_from = saved["replay_from"]
        self._checksums, self.exhausted, self.is_torn = array("I"), False, False
        self._places_before = array("Q", [saved["places_before"]])
        present = samplers.generators.states()
        undelivered: dict[int, Payload] = {}
        try:
            if saved["samplers"] is not None:
                samplers.load(saved["samplers"])
            samplers.generators.set_states(saved["at_iter"])
            self.start()
            samplers.generators.set_states(saved["at_first_draw"])
            with self.first_draws():
                while self.drawn < saved["drawn"] and not self.exhausted:
                    if position.has_delivered(self.drawn) and self.seeding != "worker":
                        self.draw(_discard, {})
                    else:
                        self.draw(keep, undelivered)
        finally:
            samplers.generators.set_states(present)
        if self.error:
            raise self.error
        checksum = self._checksum_between(saved["replay_from"], position)
        if self.drawn < position.delivered or saved["checksum"] not in (None, checksum):
            raise ValueError(
                "can't resume: the sampler does not give the indices that the saved run delivered, "
                "so samples would be repeated or skipped. Build the sampler as that run did. If "
                "it keeps state of its own, give it state_dict() and load_state_dict()."
            )
        if saved["next_checksum"] not in (None, self._checksum_at(position.delivered)):
            raise ValueError(
                "can't resume: the sampler does not go on as it did in the saved run, so samples "
                "would be repeated or skipped. Have its state_dict() hold its place in the epoch, "
                "and until then resume from a state that was saved between epochs."
            )
        return undelivered

    def replay_abandoned(self, saved: Draws) -> None:
        """Leaves stateful samplers as the saved run left them when it cut an epoch short.

        Loading their state is not enough, since they would then go on with that epoch.
        """
        samplers, announced = self.samplers, self.samplers.epoch
        if saved["replay_from"] == saved["drawn"]:
            raise ValueError(
                "can't resume: the checkpoint is from an epoch that was cut short, and with "
                "lookahead=0 the sampler's state would go on with that epoch where the unbroken "
                "run began a new one. Resume from a checkpoint that was saved inside an epoch, and "
                "raise lookahead for later ones."
            )
        samplers.announce_epoch(saved["sampler_epoch"])
        self.replay(saved, _discard)
        self.stop()
        if announced is not None:
            samplers.epochal.set_epoch(announced)

    def _match_epoch(self, saved_epoch: int | None) -> None:
        epoch = self.samplers.epoch
        if epoch is None or saved_epoch is None or epoch == saved_epoch:
            return
        if epoch:
            raise ValueError(
                f"can't resume: the state is from the middle of the sampler's epoch {saved_epoch}, "
                f"but set_epoch({epoch}) was called. Resume the loop at epoch {saved_epoch}."
            )
        self.samplers.epochal.set_epoch(saved_epoch)
