"""A loader's run from epoch to epoch: seeds, progress, and saving and resuming both."""

import copy
import weakref
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from rpcloader.trainer import generators, state
from rpcloader.trainer.batches import MAX_LOOKAHEAD, BatchEpoch, BatchPlan
from rpcloader.trainer.cursor import Cursor
from rpcloader.trainer.generators import States
from rpcloader.trainer.ranks import rank_and_world_size
from rpcloader.trainer.sampling import Draws, Samplers, plain_snapshot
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
    # Counts, over all loaders, the times that a loaded state set the global generator. Of the
    # loaders in one checkpoint only the first to start may do so, or it would be wound back.
    _global_restores = 0

    def __init__(self) -> None:
        self.idle_lanes = IdleLanes()
        self._next_epoch = 0
        self._base_seed: int | None = None
        self._loaded: State | None = None
        self._restores_at_load = 0
        self._draws: Draws | None = None
        self._streams: StreamProgress | None = None
        self._epoch: weakref.ref[BatchEpoch | StreamEpoch] | None = None
        # The state to report for an epoch that has started but not yet been read from.
        self._at_start: State | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy goes on with the next epoch, or with a state that was loaded."""
        kept = ("_next_epoch", "_base_seed", "_loaded", "_streams")
        return Timeline, (), {name: getattr(self, name) for name in kept}

    def start_epoch(
        self, loader: Loader, lookahead: int | None, version: Version, allocator: Allocator | None
    ) -> BatchEpoch | StreamEpoch:
        samplers, loaded = _samplers(loader), self._loaded
        if loaded:
            self._restore(loaded, samplers)
        self._loaded = None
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

    def _restore(self, loaded: State, samplers: Samplers) -> None:
        self._next_epoch, self._base_seed = loaded["epoch"], loaded["base_seed"]
        self._draws = self._streams = None
        self.drop_idle_lanes()
        states: States = loaded["generators"]
        if self._restores_at_load != Timeline._global_restores:
            states = generators.only(states, samplers.generators.own_names)
        if not state.is_mid_epoch(loaded):
            # A loop that seeds each epoch has done so since load(), as it did in the saved run.
            reseeded = samplers.generators.reseeded(loaded["seeds"])
            states = generators.only(states, set(states) - reseeded)
        Timeline._global_restores += 1
        samplers.generators.set_states(states)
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
        seed = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loader.generator)
        self._base_seed = int(seed.item())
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
            for index, (cursor, last) in enumerate(zip(progress.cursors, cursors, strict=True)):
                cursor.carry = last.carry
                # Where an abandoned pass left the generators depends on timing, so they start anew.
                if not last.ended or not loader.persistent_workers:
                    cursor.reseed = derive_seed(plan.base_seed, self._next_epoch, index)
        return progress

    def load(self, loader: Loader, given: State) -> None:
        samplers = _samplers(loader)
        self._loaded = None
        if given:
            fitted = state.fit(given, _shape(loader, samplers), *_rank(samplers), samplers)
            self._loaded, self._restores_at_load = copy.deepcopy(fitted), Timeline._global_restores
            samplers.generators.set_states(fitted["generators"])

    def save(self, loader: Loader, before_last_batch: bool = False) -> State:
        if self._loaded:
            return copy.deepcopy(self._loaded)
        epoch, draws, streams = self._epoch and self._epoch(), self._draws, self._streams
        if isinstance(epoch, StreamEpoch):
            epoch.look_ahead()
        if draws and not draws.drawn and not draws.exhausted and self._at_start:
            return copy.deepcopy(self._at_start)
        if before_last_batch:
            draws, streams = draws and draws.before_last(), streams and streams.before_last()
        saved = self._between_epochs(loader, _samplers(loader), streams)
        under_way = {"epoch": self._next_epoch - 1, "base_seed": self._base_seed, "samplers": None}
        if streams and not streams.finished:
            saved["streams"]["under_way"] = True
            return saved | under_way
        if draws and not draws.finished:
            return saved | under_way | {"draws": draws.to_plain()}
        return saved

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


def _samplers(loader: Loader) -> Samplers:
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
