"""Numbers and seeds a loader's epochs, drawing from the trainer's generators just as torch does."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from rpcloader.errors import warn_user
from rpcloader.torch_compat import torch_internals
from rpcloader.torch_compat.lengths import length_of
from rpcloader.torch_compat.seeding import derive_seed
from rpcloader.trainer.epochs import rng_states
from rpcloader.trainer.epochs.dealing import Deal
from rpcloader.trainer.epochs.map_epoch import MAX_LOOKAHEAD, MapPlan
from rpcloader.trainer.epochs.places import Places
from rpcloader.trainer.epochs.sampling import EpochIndices, Samplers, whole_number
from rpcloader.trainer.epochs.stream_cursor import StreamCursor, StreamPlan, StreamProgress
from rpcloader.trainer.remote_loader.checkpoints.checkpoint_format import Loader, State, rank_of

TORCH_PREFETCH_FACTOR = 2
_DEFAULT_STREAM_DEPTH = 4


Seeding = Literal["batch", "sample"]


class MapOptions(NamedTuple):
    """Those that torch's loader lacks."""

    lookahead: int | None
    skip_errors: int
    seeding: Seeding
    # The loader whose `len()` the training loop sees.
    measured: Loader


@dataclass
class EpochSeeds:
    """With a batch's rank and position, or a sample's place, these decide the nodes' draws."""

    next_epoch: int = 0
    # Drawn for each epoch, or just once if the workers are persistent.
    base_seed: int | None = None

    def draw_base_seed(self, loader: Loader) -> bool:
        """False if the last one stays."""
        if loader.persistent_workers and self.base_seed is not None:
            return False
        self.base_seed = rng_states.draw_seed(loader.generator)
        return True


def new_indices(
    loader: Loader, samplers: Samplers, seeding: Seeding, saved: dict[str, Any] | None
) -> EpochIndices:
    """A resumed epoch keeps the seeding that it began with, so that its rest is exact."""
    deal = Deal(**saved["deal"]) if saved and saved["deal"] else None
    if (saved["seeding"] if saved else seeding) == "batch":
        return EpochIndices(samplers, None, deal)
    batched = loader.batch_sampler is not None
    run = _run_of_places(samplers) if batched else 1
    places = Places(*rank_of(samplers), run, batched, deal.first_place if deal else 0)
    return EpochIndices(samplers, places, deal)


def _run_of_places(samplers: Samplers) -> int:
    """Accelerate's BatchSamplerShard gives each rank a whole batch in turn, or a slice of one."""
    for sampler in samplers.all:
        ranks, size = whole_number(sampler, "num_processes"), whole_number(sampler, "batch_size")
        if ranks and size:
            return size // ranks if whole_number(sampler, "split_batches") else size
    return 1


def start_sampler(loader: Loader, indices: EpochIndices, seeds: EpochSeeds) -> None:
    """In torch's order, which with persistent workers calls iter() twice in the first epoch."""
    indices.start()
    if seeds.draw_base_seed(loader) and loader.persistent_workers:
        indices.start()


def epoch_length(loader: Loader, samplers: Samplers) -> int | None:
    """torch doesn't ask, so a `__len__` that shuffles must not move the generators."""
    before = samplers.generators.states()
    length = length_of(loader)
    samplers.generators.set_states(before)
    return length


def map_plan(
    loader: Loader, samplers: Samplers, seeds: EpochSeeds, options: MapOptions, length: int | None
) -> MapPlan:
    assert seeds.base_seed is not None
    lookahead = options.lookahead
    return MapPlan(
        seeds.base_seed,
        seeds.next_epoch,
        rank_of(samplers)[0],
        batched=loader.batch_sampler is not None,
        lookahead=MAX_LOOKAHEAD if lookahead is None else min(lookahead, MAX_LOOKAHEAD),
        prefetch_factor=loader.prefetch_factor,
        in_order=loader.in_order,
        timeout_s=loader.timeout,
        skip_errors=options.skip_errors,
        length=length,
        torch_lookahead=(loader.prefetch_factor or TORCH_PREFETCH_FACTOR) * loader.num_workers,
    )


def start_streams(
    loader: Loader, seeds: EpochSeeds, last_epoch: StreamProgress | None, loaded: State | None
) -> StreamProgress:
    """Where each stream starts: at a checkpoint's position, or at the beginning of a new pass."""
    saved = loaded["streams"] if loaded else None
    cursors = last_epoch.cursors if last_epoch else []
    if saved:
        cursors = [StreamCursor.from_plain(cursor) for cursor in saved["cursors"]]
    if saved and saved["under_way"]:
        plan = _stream_plan(loader, seeds, saved["shared_seed"])
        return StreamProgress(plan, cursors, saved["turn"])
    plan = _stream_plan(loader, seeds, _draw_stream_seeds(loader, seeds))
    progress = StreamProgress.fresh(plan)
    if plan.continued and len(cursors) == len(progress.cursors):
        if saved and any(cursor.delivered and not cursor.ended for cursor in cursors):
            warn_user(
                "the checkpoint is from an epoch that was cut short. If the dataset keeps its "
                "position from epoch to epoch, it goes back to where that epoch began. With "
                "num_workers=1 or more and no persistent_workers, a resume is exact."
            )
        for index, (cursor, last) in enumerate(zip(progress.cursors, cursors, strict=True)):
            cursor.persistent_state = last.persistent_state
            # Where an abandoned pass left the generators depends on timing, so they start anew.
            if not last.ended or not loader.persistent_workers:
                cursor.reseed = derive_seed(plan.base_seed, seeds.next_epoch, index)
    return progress


def _draw_stream_seeds(loader: Loader, seeds: EpochSeeds) -> int | None:
    """Returns the seed that all streams of a DataPipe share."""
    is_datapipe = torch_internals.is_datapipe(loader.dataset)
    shared_seed = torch_internals.draw_datapipe_seed(loader.generator) if is_datapipe else None
    if seeds.draw_base_seed(loader) and is_datapipe and loader.num_workers:
        torch_internals.draw_datapipe_seed(loader.generator)  # As torch does, unused.
    return shared_seed


def _stream_plan(loader: Loader, seeds: EpochSeeds, shared_seed: int | None) -> StreamPlan:
    assert seeds.base_seed is not None
    return StreamPlan(
        streams=loader.num_workers,
        base_seed=seeds.base_seed,
        depth=loader.prefetch_factor or _DEFAULT_STREAM_DEPTH,
        shared_seed=shared_seed,
        continued=loader.persistent_workers or not loader.num_workers,
        in_order=loader.in_order,
        timeout_s=loader.timeout,
    )
