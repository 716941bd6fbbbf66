"""A loader's run from epoch to epoch: seeds, progress, and saving and resuming both."""

import copy
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from rpcloader.trainer import generators, state
from rpcloader.trainer.batches import MAX_LOOKAHEAD, BatchEpoch, BatchPlan
from rpcloader.trainer.cursor import Cursor
from rpcloader.trainer.notices import warn_user
from rpcloader.trainer.ranks import rank_and_world_size
from rpcloader.trainer.sampling import Draws, EpochNumbers, Samplers, plain_snapshot
from rpcloader.trainer.service import Version
from rpcloader.trainer.state import State
from rpcloader.trainer.streams import IdleLanes, StreamEpoch, StreamPlan, StreamProgress
from rpcloader.wire import torch_internals
from rpcloader.wire.buffers import Allocator
from rpcloader.wire.lengths import map_style_length
from rpcloader.wire.randomness import derive_seed

Loader = DataLoader[Any]
_DEFAULT_STREAM_DEPTH = 4


class Timeline:
    # Counts, over all loaders, the times that a loaded state set the global generator or was read
    # from. Of the loaders in one checkpoint only the first may set it, or it would be wound back.
    _global_restores = 0

    def __init__(self) -> None:
        self.idle_lanes = IdleLanes()
        self._next_epoch = 0
        self._base_seed: int | None = None
        # Kept until its epoch is first read from, so that an unused iter() doesn't lose it.
        self._loaded: State | None = None
        self._restores_at_load = Timeline._global_restores
        # Whether the generators have been set from it, and have run on since.
        self._generators_run_on = False
        self._numbers = EpochNumbers()
        # The current epoch's, from its first batch until the loop sees its end.
        self._announced: dict[str, Any] | None = None
        self._draws: Draws | None = None
        self._streams: StreamProgress | None = None
        self._epoch: weakref.ref[BatchEpoch | StreamEpoch] | None = None
        # The state to report for an epoch that has started but not yet been read from.
        self._at_start: State | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy goes on with the next epoch, or with a state that was loaded."""
        kept = ("_next_epoch", "_base_seed", "_loaded", "_generators_run_on", "_streams")
        return Timeline, (), {name: getattr(self, name) for name in kept}

    @property
    def loaded(self) -> State | None:
        return self._loaded

    def reopens_finished_epoch(self, loader: Loader) -> bool:
        """Whether the loop has resumed in the epoch at whose last step the state was saved."""
        if not self._loaded or self._loaded.get("last_step") is None:
            return False
        samplers = samplers_of(loader)
        if self._numbers.repeat(self._loaded["last_step"], samplers, loader.dataset):
            return True
        if samplers.generators.rewound(self._loaded["seeds"], self._loaded["generators"]):
            warn_user(
                "the loaded state is from an epoch's last step, and a generator has been given "
                "that epoch's seed again, so its batches may repeat. Resume the loop at the next "
                "epoch."
            )
        return False

    def restore_generators(self, loader: Loader) -> None:
        """Now and not at the next epoch's start, as the saved run drew from them in between."""
        assert self._loaded
        self._set_generators(self._pending(loader), samplers_of(loader), set())
        Timeline._global_restores += 1
        self._loaded["last_step"], self._generators_run_on = None, True

    def announce_loaded_epoch(self, loader: Loader) -> None:
        if self._loaded and self._loaded["draws"]:
            samplers_of(loader).announce_epoch_of(self._loaded["draws"])

    def read_listener(self, loader: Loader, empty: bool = False) -> Callable[[bool], None]:
        """For the iterator of the epoch that has just started, or of an empty rest."""
        loaded, epoch = self._loaded, self._epoch

        def on_read(at_end: bool) -> None:
            if loaded and loaded is self._loaded:
                if empty:
                    self.restore_generators(loader)
                else:
                    self._loaded = None
                    Timeline._global_restores += 1
            if epoch is self._epoch:
                self._announced = None if at_end else self._take_numbers(loader)

        return on_read

    def _take_numbers(self, loader: Loader) -> dict[str, Any]:
        numbers = self._numbers.take(samplers_of(loader), loader.dataset)
        # A 0 after the first epoch is a default that the loop doesn't set.
        return {name: n for name, n in numbers.items() if n or self._next_epoch == 1}

    def start_epoch(
        self, loader: Loader, lookahead: int | None, version: Version, allocator: Allocator | None
    ) -> BatchEpoch | StreamEpoch:
        samplers, loaded = samplers_of(loader), self._loaded and self._pending(loader)
        if loaded:
            self._restore(loaded, samplers)
        self._announced = None
        self._at_start = loaded or self._between_epochs(loader, samplers, self._streams)
        epoch: BatchEpoch | StreamEpoch
        if isinstance(loader.dataset, IterableDataset):
            self._streams = self._stream_progress(loader, loaded)
            epoch = StreamEpoch(version.deploy, self._streams, allocator, self.idle_lanes)
        else:
            saved = loaded["draws"] if loaded else None
            self._draws = Draws(samplers)
            if saved is None:
                self._start_sampler(loader, self._draws)
            assert self._base_seed is not None
            plan = BatchPlan(
                self._base_seed,
                self._next_epoch,
                _rank(samplers)[0],
                batched=loader.batch_sampler is not None,
                lookahead=MAX_LOOKAHEAD if lookahead is None else min(lookahead, MAX_LOOKAHEAD),
                prefetch_factor=loader.prefetch_factor,
                in_order=loader.in_order,
                timeout_s=loader.timeout,
            )
            may_start_spent = bool(loaded and loaded["samplers"])
            epoch = BatchEpoch(version.deploy, self._draws, plan, allocator, saved, may_start_spent)
        self._next_epoch += 1
        self._epoch = weakref.ref(epoch)
        return epoch

    def drop_idle_lanes(self) -> None:
        self.idle_lanes.retire()
        self.idle_lanes = IdleLanes()

    def _pending(self, loader: Loader) -> State:
        assert self._loaded
        if self._generators_run_on:
            now = samplers_of(loader).generators
            self._loaded["generators"] = generators.only(
                now.states(), set(self._loaded["generators"])
            )
            self._loaded["seeds"] = now.initial_seeds()
        return self._loaded

    def _set_generators(self, loaded: State, samplers: Samplers, but: set[str]) -> None:
        names = set(loaded["generators"]) - but
        if self._generators_run_on or self._restores_at_load == Timeline._global_restores:
            Timeline._global_restores += 1
            self._restores_at_load = Timeline._global_restores
        else:
            names &= samplers.generators.own_names
        samplers.generators.set_states(generators.only(loaded["generators"], names))
        self._generators_run_on = False

    def _restore(self, loaded: State, samplers: Samplers) -> None:
        self._next_epoch, self._base_seed = loaded["epoch"], loaded["base_seed"]
        self._draws = self._streams = None
        self.drop_idle_lanes()
        reseeded = set()
        if not state.is_mid_epoch(loaded):
            # A loop that seeds each epoch has done so since load(), as it did in the saved run.
            reseeded = samplers.generators.reseeded(loaded["seeds"])
        self._set_generators(loaded, samplers, reseeded)
        if loaded.get("abandoned"):
            Draws(samplers).replay_abandoned(loaded["abandoned"])
        if loaded["samplers"]:
            wanted = samplers.epoch
            samplers.load(loaded["samplers"])
            if wanted and wanted != samplers.epoch:
                samplers.epochal.set_epoch(wanted)  # The loop has already announced the new epoch.

    def _start_sampler(self, loader: Loader, draws: Draws) -> None:
        """In torch's order, which with persistent workers calls iter() twice in the first epoch."""
        draws.start()
        if self._draw_base_seed(loader) and loader.persistent_workers:
            draws.start()

    def _draw_base_seed(self, loader: Loader) -> bool:
        if loader.persistent_workers and self._base_seed is not None:
            return False
        self._base_seed = generators.draw_seed(loader.generator)
        return True

    def _stream_progress(self, loader: Loader, loaded: State | None) -> StreamProgress:
        saved = loaded["streams"] if loaded else None
        cursors = self._streams.cursors if self._streams else []
        if saved:
            cursors = [Cursor.from_plain(cursor) for cursor in saved["cursors"]]
        under_way = bool(saved and saved["under_way"])
        shared_seed = saved["shared_seed"] if saved and under_way else None
        if not under_way:
            is_datapipe = torch_internals.is_datapipe(loader.dataset)
            if is_datapipe:
                shared_seed = torch_internals.draw_datapipe_seed(loader.generator)
            if self._draw_base_seed(loader) and is_datapipe and loader.num_workers:
                torch_internals.draw_datapipe_seed(loader.generator)  # As torch does, unused.
        assert self._base_seed is not None
        plan = StreamPlan(
            streams=loader.num_workers,
            base_seed=self._base_seed,
            depth=loader.prefetch_factor or _DEFAULT_STREAM_DEPTH,
            shared_seed=shared_seed,
            continued=loader.persistent_workers or not loader.num_workers,
            in_order=loader.in_order,
            timeout_s=loader.timeout,
        )
        if saved and under_way:
            return StreamProgress(plan, cursors, saved["turn"])
        progress = StreamProgress.fresh(plan)
        if plan.continued and len(cursors) == len(progress.cursors):
            if saved and any(cursor.delivered and not cursor.ended for cursor in cursors):
                warn_user(
                    "the checkpoint is from an epoch that was cut short. If the dataset keeps its "
                    "position from epoch to epoch, it goes back to where that epoch began. With "
                    "num_workers=1 or more and no persistent_workers, a resume is exact."
                )
            for index, (cursor, last) in enumerate(zip(progress.cursors, cursors, strict=True)):
                cursor.carry = last.carry
                # Where an abandoned pass left the generators depends on timing, so they start anew.
                if not last.ended or not loader.persistent_workers:
                    cursor.reseed = derive_seed(plan.base_seed, self._next_epoch, index)
        return progress

    def load(self, loader: Loader, given: State) -> None:
        samplers = samplers_of(loader)
        self._loaded, self._generators_run_on = None, False
        self._numbers.unwatch(samplers, loader.dataset)
        if given:
            fitted = state.fit(given, _shape(loader, samplers), *_rank(samplers), samplers)
            self._loaded, self._restores_at_load = copy.deepcopy(fitted), Timeline._global_restores
            samplers.generators.set_states(fitted["generators"])
            self._numbers.watch(fitted.get("last_step") or {}, samplers, loader.dataset)

    def save(self, loader: Loader, before_last_batch: bool = False) -> State:
        if self._loaded:
            return copy.deepcopy(self._pending(loader))
        epoch, draws, streams = self._epoch and self._epoch(), self._draws, self._streams
        if isinstance(epoch, StreamEpoch):
            epoch.look_ahead()
        if draws and not draws.drawn and not draws.exhausted and self._at_start:
            return copy.deepcopy(self._at_start)
        if before_last_batch:
            draws, streams = draws and draws.before_last(), streams and streams.before_last()
        saved = self._between_epochs(loader, samplers_of(loader), streams)
        under_way = {"epoch": self._next_epoch - 1, "base_seed": self._base_seed, "samplers": None}
        if streams and not streams.finished:
            saved["streams"]["under_way"] = True
            return saved | under_way
        if draws and not draws.finished:
            return saved | under_way | {"draws": draws.to_plain()}
        return saved | {"last_step": copy.copy(self._announced)}

    def _between_epochs(
        self, loader: Loader, samplers: Samplers, progress: StreamProgress | None
    ) -> State:
        rank, world_size = _rank(samplers)
        names = {"torch", *samplers.generators.own_names}
        names |= self._draws.used_generators if self._draws else set()
        streams = progress and {
            "under_way": False,
            "turn": progress.turn,
            "shared_seed": progress.plan.shared_seed,
            "cursors": [cursor.to_plain() for cursor in progress.cursors],
        }
        return {
            "version": state.VERSION,
            "rank": rank,
            "world_size": world_size,
            "shape": _shape(loader, samplers),
            "epoch": self._next_epoch,
            "base_seed": self._base_seed if loader.persistent_workers else None,
            "seeds": samplers.generators.initial_seeds(),
            "generators": generators.only(samplers.generators.states(), names),
            "samplers": plain_snapshot(samplers.snapshot()) if samplers.stateful else None,
            "draws": None,
            "streams": streams,
        }


def samplers_of(loader: Loader) -> Samplers:
    batch_sampler = loader.batch_sampler
    return Samplers(loader.sampler if batch_sampler is None else batch_sampler, loader)


def _rank(samplers: Samplers) -> tuple[int, int]:
    rank, world_size = rank_and_world_size()
    for sampler in samplers.all if world_size == 1 else ():
        own = getattr(sampler, "rank", None), getattr(sampler, "num_replicas", None)
        if isinstance(own[0], int) and isinstance(own[1], int):
            return own[0], own[1]
    return rank, world_size


def _shape(loader: Loader, samplers: Samplers) -> dict[str, Any]:
    iterable = isinstance(loader.dataset, IterableDataset)
    outermost = samplers.outermost
    return {
        "kind": "iterable" if iterable else "map-style",
        "dataset_length": map_style_length(loader.dataset),
        "batch_size": loader.batch_size or getattr(outermost, "batch_size", None),
        "drop_last": bool(loader.drop_last or getattr(outermost, "drop_last", False)),
        "sampler": type(samplers.all[-1]).__name__,
        "num_workers": loader.num_workers if iterable else None,
        "stateful_samplers": len(samplers.stateful),
        "generators": len(samplers.generators.own_names),
    }
