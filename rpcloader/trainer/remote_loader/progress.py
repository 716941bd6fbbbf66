"""Where a loader stands in its run: which epoch is under way, and how much of it is delivered."""

import copy
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset

from rpcloader.errors import warn_user
from rpcloader.payload.buffers.allocators import Allocator
from rpcloader.stored_names import stable_name
from rpcloader.trainer.epochs import checkpoint_format, rng_states
from rpcloader.trainer.epochs.checkpoint_format import State, Streams
from rpcloader.trainer.epochs.epoch_indices import EpochIndices
from rpcloader.trainer.epochs.iterable_epoch import IdleWorkers, IterableEpoch
from rpcloader.trainer.epochs.loader_options import LoaderFields
from rpcloader.trainer.epochs.map_style.epoch import Carried, MapEpoch
from rpcloader.trainer.epochs.map_style.generator_keys import GeneratorKeys
from rpcloader.trainer.epochs.map_style.trainer_check import TrainersDataset
from rpcloader.trainer.epochs.position import Position
from rpcloader.trainer.epochs.sampling import (
    Loader,
    Samplers,
    open_snapshot,
    samplers_of,
    with_numpy,
)
from rpcloader.trainer.epochs.skipping import SkippedSample
from rpcloader.trainer.epochs.stream_cursor import StreamProgress
from rpcloader.trainer.remote_loader import epoch_start
from rpcloader.trainer.remote_loader.checkpoints import fitting, redeal
from rpcloader.trainer.remote_loader.checkpoints.epoch_numbers import EpochNumbers
from rpcloader.trainer.remote_loader.checkpoints.resume import PendingResume
from rpcloader.trainer.remote_loader.dataset_versions import EpochVersion
from rpcloader.trainer.remote_loader.epoch_start import EpochSeeds


@stable_name
class LoaderProgress:
    """Follows the epoch that was started last, and can describe it as a state at any moment.

    The epoch's position is kept after its iterator is gone, for a `state_dict()` after a `break`.
    """

    def __init__(self) -> None:
        self.idle_workers = IdleWorkers()
        self.resume: PendingResume | None = None
        self._seeds = EpochSeeds()
        self._numbers = EpochNumbers()
        # What the loop gave to set_epoch, from the epoch's first batch until the loop sees its end.
        self._announced: dict[str, Any] | None = None
        self._indices: EpochIndices | None = None
        self._streams: StreamProgress | None = None
        self._epoch: weakref.ref[MapEpoch | IterableEpoch] | None = None
        # The state to report for an epoch that has started but not yet been read from.
        self._at_start: State | None = None
        self._skipped_earlier: list[SkippedSample] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy goes on with the next epoch, or with a state that was loaded."""
        return LoaderProgress, (), {
            "_next_epoch": self._seeds.next_epoch,
            "_base_seed": self._seeds.base_seed,
            "_loaded": self.resume and self.resume.state,
            "_generators_run_on": bool(self.resume and self.resume.generators_run_on),
            "_streams": self._streams,
            "_first_keys": dict(self._seeds.keys.first_keys),
            "_has_old_seeding": self._seeds.has_old_seeding,
        }  # fmt: skip

    def __setstate__(self, state: dict[str, Any]) -> None:
        keys, is_old = (
            GeneratorKeys(state.get("_first_keys", {})),
            state.get("_has_old_seeding", True),
        )
        self._seeds = EpochSeeds(state["_next_epoch"], state["_base_seed"], keys, is_old)
        self._streams = state["_streams"]
        if state["_loaded"]:
            loaded = checkpoint_format.unpack(state["_loaded"])
            self.resume = PendingResume(loaded, state["_generators_run_on"])

    def skipped(self) -> list[SkippedSample]:
        epoch = self._seeds.next_epoch - 1
        entries = self._indices.bookmark.now.skipped if self._indices else ()
        return self._skipped_earlier + [
            SkippedSample(epoch, each["position"], with_numpy(each["index"]), each["cause"])
            for each in entries
        ]

    def reopens_finished_epoch(self, loader: Loader) -> bool:
        return bool(self.resume and self.resume.reopens_finished_epoch(loader, self._numbers))

    def start_epoch(
        self,
        loader: Loader,
        measured: Loader,
        options: LoaderFields,
        version: EpochVersion,
        own: TrainersDataset,
        allocator: Allocator | None,
    ) -> MapEpoch | IterableEpoch:
        """`measured` is the loader whose `len()` the training loop sees."""
        samplers, loaded = samplers_of(loader), None
        self._skipped_earlier = self.skipped()
        if self.resume:
            state = self.resume.state
            fitting.check_constructors(state, version.latest.follows_trainers_seed)
            # The resumed epoch lists its skipped samples again, and later epochs are yet to come.
            self._skipped_earlier = [s for s in self._skipped_earlier if s.epoch < state["epoch"]]
            keys = GeneratorKeys(dict(state["first_keys"]))
            self._seeds = EpochSeeds(state["epoch"], state["base_seed"], keys, state["old_seeding"])
            self._indices = self._streams = None
            self.drop_idle_workers()
            loaded = self.resume.restore(loader, samplers)
        self._announced = None
        self._at_start = loaded or self._between_epochs(loader, samplers)
        seeds, last = self._seeds, self._streams
        epoch: MapEpoch | IterableEpoch
        if isinstance(loader.dataset, IterableDataset):
            self._streams = epoch_start.start_streams(loader, seeds, options, last, loaded)
            epoch = IterableEpoch(version().deploy, self._streams, allocator, self.idle_workers)
        else:
            saved = loaded["draws"] if loaded else None
            indices = epoch_start.new_indices(loader, samplers, options.seeding, seeds, saved)
            self._indices, deal = indices, indices.deal
            length = deal.end if deal else epoch_start.epoch_length(measured, samplers)
            if saved is None:
                epoch_start.start_sampler(loader, indices, seeds)
            plan = epoch_start.map_plan(loader, samplers, seeds, options, length)
            self._streams = epoch_start.start_streams(loader, seeds, options, last, loaded)
            carried = Carried(seeds.keys, self._streams, self.idle_workers)
            may_start_spent = bool(loaded and loaded["samplers"])
            epoch = MapEpoch(
                version, indices, plan, carried, own, allocator, saved, may_start_spent
            )
            if loader.num_workers and saved is None and not seeds.has_old_seeding:
                epoch.prime()
        seeds.next_epoch += 1
        self._epoch = weakref.ref(epoch)
        return epoch

    def give_back(self) -> tuple[torch.Generator, Iterator[Any] | None]:
        """Lets torch's workers take over an epoch that has delivered nothing.

        Returns a generator that gives the epoch's base seed, and a map-style dataset's indices.
        """
        epoch, source = self._epoch and self._epoch(), self._seeds.source_of_base_seed
        assert source
        return source, epoch.drawn.give_back() if isinstance(epoch, MapEpoch) else None

    def read_listener(self, loader: Loader, empty: bool = False) -> Callable[[bool], None]:
        """Returns the function that the newest iterator calls at its first read and at its end.

        `empty` says that the iterator stands for the rest of an epoch that had already ended.
        """
        resume, epoch = self.resume, self._epoch

        def on_read(at_end: bool) -> None:
            if resume and resume is self.resume:
                if empty:
                    resume.restore_generators(loader)
                else:
                    self.resume = None
                    resume.note_use()
            if epoch is self._epoch:
                self._announced = None if at_end else self._take_numbers(loader)

        return on_read

    def _take_numbers(self, loader: Loader) -> dict[str, Any]:
        numbers = self._numbers.take(samplers_of(loader), loader.dataset)
        # After the first epoch, a 0 shows that the loop doesn't call set_epoch.
        return {name: n for name, n in numbers.items() if n or self._seeds.next_epoch == 1}

    def drop_idle_workers(self) -> None:
        self.idle_workers.retire()
        self.idle_workers = IdleWorkers()

    def load(self, loader: Loader, given: Mapping[str, Any]) -> None:
        samplers, self.resume = samplers_of(loader), None
        self._numbers.unwatch(samplers, loader.dataset)
        if given:
            fitted = fitting.fit(given, loader, samplers)
            self.resume = PendingResume(copy.deepcopy(fitted), sampler_epoch=samplers.epoch)
            samplers.generators.set_states(fitted["generators"])
            self._numbers.watch(fitted["last_step"] or {}, samplers, loader.dataset)

    def save(self, loader: Loader, before_last_batch: bool = False) -> State:
        if self.resume:
            return copy.deepcopy(self.resume.current_state(loader))
        epoch, indices, streams = self._epoch and self._epoch(), self._indices, self._streams
        if epoch:
            epoch.look_ahead()
        position = Position()
        if streams:
            bookmark = streams.bookmark
            position = bookmark.before_last_batch() if before_last_batch else bookmark.now
        is_untouched = indices and not (indices.is_read and (indices.drawn or indices.exhausted))
        is_torn_at_start = indices and indices.is_torn and not indices.bookmark.now.total
        dealer = redeal.describe(loader)
        if (is_untouched or is_torn_at_start) and self._at_start:
            return {**copy.deepcopy(self._at_start), "dealer": self._at_start["dealer"] or dealer}
        samplers = samplers_of(loader)
        saved, seeds = self._between_epochs(loader, samplers, position), self._seeds
        if samplers.snapshot_error:
            warn_user(
                f"the sampler's state can't be saved ({samplers.snapshot_error}), so a resumed run "
                "starts it afresh and may repeat its earlier epochs' order. Fix its state_dict()."
            )
        if indices:
            is_under_way = not indices.is_finished_at(position)
        else:
            # A copy of a map-style loader has streams and no indices, and starts a new epoch.
            is_iterable = streams is not None and streams.feed is None
            is_under_way = is_iterable and not all(cursor.ended for cursor in position.cursors)
        if not is_under_way:
            return {**saved, "dealer": dealer, "last_step": copy.copy(self._announced)}
        if streams and (indices is None or indices.seeding == "worker"):
            saved["streams"] = _saved_streams(streams, position, under_way=True)
        return {
            **saved,
            "epoch": seeds.next_epoch - 1,
            "base_seed": seeds.base_seed,
            "samplers": None,
            "own_epoch": None,
            "draws": indices.save(position, dealer) if indices else None,
        }

    def _between_epochs(
        self, loader: Loader, samplers: Samplers, position: Position | None = None
    ) -> State:
        rank, world_size = samplers.rank()
        names = {"torch", *samplers.generators.own_names}
        names |= self._indices.used_generators if self._indices else set()
        streams = None
        if progress := self._streams:
            position = position or progress.bookmark.now
            # A map-style dataset's streams matter only if they are torch's workers, and persist.
            has_state = any(each.persistent_state or each.abandoned for each in position.cursors)
            if progress.feed is None or has_state:
                streams = _saved_streams(progress, position, under_way=False)
        return {
            "version": checkpoint_format.VERSION,
            "rank": rank,
            "world_size": world_size,
            "shape": fitting.shape_of(loader, samplers),
            "epoch": self._seeds.next_epoch,
            "base_seed": self._seeds.base_seed if loader.persistent_workers else None,
            "seeds": samplers.generators.initial_seeds(),
            "generators": rng_states.only(samplers.generators.states(), names),
            "samplers": open_snapshot(samplers.snapshot()),
            "own_epoch": samplers.epoch if self._indices and self._indices.counts_epochs else None,
            "draws": None,
            "streams": streams,
            "first_keys": sorted(self._seeds.keys.first_keys.items()),
            "old_seeding": self._seeds.has_old_seeding,
            "dealer": None,
            "abandoned": None,
            "last_step": None,
            "persistent_validation": False,
            "refusal": None,
            "framework_pass": None,
            "torchdata": None,
        }


def _saved_streams(progress: StreamProgress, position: Position, under_way: bool) -> Streams:
    return {
        "under_way": under_way,
        "turn": position.turn,
        "shared_seed": progress.plan.shared_seed,
        "cursors": [cursor.save() for cursor in position.cursors],
    }
