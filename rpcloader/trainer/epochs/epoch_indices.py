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
from rpcloader.trainer.epochs.checkpoint_format import Dealer, Draws, Skipped
from rpcloader.trainer.epochs.dealing import Deal
from rpcloader.trainer.epochs.places import Places
from rpcloader.trainer.epochs.rng_states import States
from rpcloader.trainer.epochs.sampling import Samplers, Seeding, open_snapshot

# Larger sampler states are snapshotted less often, to cost about this much a batch.
_SNAPSHOT_BYTES_PER_BATCH = 16 << 10
# Turns a position, its indices and their places into a request.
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
    """As a saved state has it."""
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
        """`places` go with `seeding="sample"`. A `deal` replaces the samplers."""
        self.samplers, self._places, self.deal = samplers, places, deal
        # "auto" gives way to the epoch's choice before its first batch is delivered.
        self.seeding = seeding
        # What the batches' seeds are made from, once that is known. See generator_keys.py.
        self.generator_keys: dict[str, int] | None = None
        # Whether the loop has asked for a batch. The first draws may come before that.
        self.is_read = False
        self.drawn = 0
        self.exhausted = False
        # What the sampler raised, to be raised in turn once the batches before it are out.
        self.error: Exception | None = None
        # Ctrl-C came while the sampler was being drawn from, so its place is unknown.
        self.is_torn = False
        # The samples that were left out of delivered batches.
        self.skipped: list[Skipped] = []
        # All positions below `delivered` have been delivered, and so have those in `ahead`.
        self.delivered = 0
        self.ahead: set[int] = set()
        self.used_generators: set[str] = set()
        # Whether the sampler has advanced its own `epoch`, so that no loop needs to.
        self.counts_epochs = False
        self.iterator: Iterator[Any] = iter(())
        self._at_iter: States = {}
        self._at_first_draw: States = {}
        self._sampler_epoch: int | None = None
        self._last_delivered: int | None = None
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
        self.iterator = iter(self.deal or self.samplers.outermost)
        self.counts_epochs |= self.samplers.epoch != epoch
        self.used_generators |= self._used_since(self._at_iter)

    def length(self) -> int | None:
        return self.deal.end if self.deal else length_of(self.samplers.outermost)

    def _take_snapshot(self) -> None:
        if snapshot := self.samplers.snapshot():
            self._snapshots.append((self.drawn, snapshot))

    def _used_since(self, before: States) -> set[str]:
        return changed_generators(before, self.samplers.generators.states())

    @contextmanager
    def first_draws(self) -> Iterator[None]:
        self._at_first_draw = self.samplers.generators.states()
        self._sampler_epoch = self.samplers.epoch
        # All count as used until it is known which are, as Ctrl-C may come first.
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
        self.is_torn = True  # A generator that Ctrl-C went through would just end.
        if self._snapshots:
            # Just before the draw, so that it holds what the sampler has heard from training.
            position, snapshot = self._snapshots[-1]
            earned_bytes = (self.drawn - position) * _SNAPSHOT_BYTES_PER_BATCH
            if earned_bytes >= (len(snapshot) if position else 1):
                self._take_snapshot()
        try:
            indices = next(self.iterator)
            if isinstance(indices, Iterator):
                indices = list(indices)
            places = self._places.of(indices, self._places_before[-1]) if self._places else None
            # At once, because a sampler may hand out one list or array again and again, refilled.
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

    def is_delivered(self, position: int) -> bool:
        return position < self.delivered or position in self.ahead

    def deliver(self, position: int) -> None:
        self._drop_old_snapshots()
        self._last_delivered = position
        self.ahead.add(position)
        while self.delivered in self.ahead:
            self.delivered += 1
            self.ahead.remove(self.delivered - 1)

    def take_back(self, position: int) -> None:
        """Undoes the last `deliver`, however far that got."""
        self.ahead = {*self.ahead, *range(position, self.delivered)} - {position}
        self.delivered = min(self.delivered, position)
        self.ahead = {each for each in self.ahead if each >= self.delivered}
        self.skipped = [each for each in self.skipped if each["position"] != position]
        self._last_delivered = None

    def _drop_old_snapshots(self) -> None:
        while len(self._snapshots) > 1 and self._snapshots[1][0] <= self.delivered:
            self._snapshots.popleft()

    def before_last(self) -> "EpochIndices":
        earlier = copy.copy(self)
        if self._last_delivered is not None:
            earlier.take_back(self._last_delivered)
        return earlier

    @property
    def finished(self) -> bool:
        return self.exhausted and self.delivered >= self.drawn

    def _checksum_from(self, position: int) -> int:
        # At least the first batch, or a state with none delivered would pass unchecked.
        end = max(self.ahead, default=max(self.delivered - 1, 0)) + 1
        offset = self._checksums_from
        return zlib.crc32(self._checksums[position - offset : end - offset].tobytes())

    def _next_checksum(self) -> int | None:
        """Of the first batch that is not delivered, if it has been drawn."""
        is_drawn = self.delivered < self.drawn
        return self._checksums[self.delivered - self._checksums_from] if is_drawn else None

    def save(self, dealer: Dealer) -> Draws:
        usable = [entry for entry in self._snapshots if entry[0] <= self.delivered]
        first = self.deal.first_position if self.deal else 0
        position, snapshot = usable[-1] if usable else (first, None)
        is_level = (
            snapshot and self.drawn == self.delivered and not (self.exhausted or self.is_torn)
        )
        # A sampler that reacts to training may have changed since it was last drawn from.
        if self.seeding == "worker":  # Its workers need all of the epoch's indices again.
            position, snapshot = 0, self._snapshot_at_start
        elif is_level and (latest := self.samplers.snapshot()):
            position, snapshot = self.drawn, latest
        keys = self.generator_keys
        return {
            "delivered": self.delivered,
            "ahead": sorted(self.ahead),
            "drawn": self.drawn + self.exhausted,
            "replay_from": position,
            "seeding": self.seeding,
            "generator_keys": None if keys is None else sorted(keys.items()),
            "dealer": dealer,
            "places_before": self._places_before[position - self._checksums_from]
            if snapshot
            else 0,
            "deal": asdict(self.deal) if self.deal else None,
            "samplers": open_snapshot(snapshot),
            "sampler_epoch": self._sampler_epoch,
            "at_iter": rng_states.only(self._at_iter, self.used_generators),
            "at_first_draw": rng_states.only(self._at_first_draw, self.used_generators),
            "checksum": self._checksum_from(position),
            # A snapshot from after the last delivered batch leaves nothing else to check.
            "next_checksum": self._next_checksum() if position == self.delivered else None,
            "skipped": copy.deepcopy(self.skipped),
        }

    def replay(self, saved: Draws, keep: Keep) -> dict[int, Payload]:
        """Draws as far as the saved run had, and returns the requests that are still needed."""
        samplers = self.samplers
        self._match_epoch(saved["sampler_epoch"])
        self.delivered, self.ahead = saved["delivered"], set(saved["ahead"])
        self.drawn = self._checksums_from = saved["replay_from"]
        self._checksums, self.exhausted, self.is_torn = array("I"), False, False
        self._places_before = array("Q", [saved["places_before"]])
        self.skipped = copy.deepcopy(saved["skipped"])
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
                    if self.is_delivered(self.drawn) and self.seeding != "worker":
                        self.draw(_discard, {})
                    else:
                        self.draw(keep, undelivered)
                    self._drop_old_snapshots()
        finally:
            samplers.generators.set_states(present)
        if self.error:
            raise self.error
        expected = saved["checksum"]
        if self.drawn < self.delivered or expected not in (
            None,
            self._checksum_from(saved["replay_from"]),
        ):
            raise ValueError(
                "can't resume: the sampler does not give the indices that the saved run delivered, "
                "so samples would be repeated or skipped. Build it as that run did, and give one "
                "that keeps state of its own state_dict() and load_state_dict()."
            )
        if saved["next_checksum"] not in (None, self._next_checksum()):
            raise ValueError(
                "can't resume: the sampler does not go on as it did in the saved run, so samples "
                "would be repeated or skipped. Have its state_dict() hold its place in the epoch, "
                "and until then resume from a state that was saved between epochs."
            )
        return undelivered

    def replay_abandoned(self, saved: Draws) -> None:
        """Leaves stateful samplers as the saved run did. Their state alone would resume a pass."""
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
