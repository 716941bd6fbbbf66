"""Fits a checkpoint to the loader and rank that it is given to, or says why it can't be used."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch.utils.data import DistributedSampler, IterableDataset

from rpcloader.errors import warn_user
from rpcloader.introspection.object_graph import optional_attribute
from rpcloader.torch_compat.lengths import map_style_length
from rpcloader.trainer.epochs import checkpoint_format, rng_states
from rpcloader.trainer.epochs.checkpoint_format import Shape, State, Streams, is_mid_epoch
from rpcloader.trainer.epochs.sampling import Loader, Samplers, whole_number
from rpcloader.trainer.epochs.stream_cursor import StreamCursor
from rpcloader.trainer.remote_loader.checkpoints import redeal

# The parts of a Shape that can't change in the middle of an epoch.
_DATASET = ("kind", "dataset_length", "num_workers")


def shape_of(loader: Loader, samplers: Samplers) -> Shape:
    iterable = isinstance(loader.dataset, IterableDataset)
    outermost = samplers.outermost
    return {
        "kind": "iterable" if iterable else "map-style",
        "dataset_length": map_style_length(loader.dataset),
        "batch_size": loader.batch_size or whole_number(outermost, "batch_size"),
        "drop_last": bool(loader.drop_last or optional_attribute(outermost, "drop_last")),
        "sampler": type(samplers.all[-1]).__name__,
        "num_workers": loader.num_workers if iterable else None,
        "stateful_samplers": len(samplers.stateful),
        "generators": len(samplers.generators.own_names),
    }


def fit(given: Mapping[str, Any], loader: Loader, samplers: Samplers) -> State:
    """Returns the state that this loader resumes from. Raises ValueError if none fits."""
    rank, world_size = samplers.rank()
    state = checkpoint_format.unpack(given, rank, world_size)
    shape = shape_of(loader, samplers)
    _compare(state, shape, _DATASET if is_mid_epoch(state) else ["kind"])
    _check_resumable(state, loader)
    changes = _changes(state, loader, shape, rank, world_size)
    try:
        draws = redeal.rest_of(state, loader, samplers, rank, world_size) if changes else None
    except redeal.CannotDealError as error:
        raise ValueError(
            f"can't load this state: it is from the middle of an epoch, and "
            f"{' and '.join(changes)} changed. The rest can't be dealt out again: {error}. "
            "Resume as the saved run was set up (start torch.distributed first), or from a "
            "state saved between epochs."
        ) from None
    _compare_samplers(state, shape, world_size)
    is_own_state = (state["rank"], state["world_size"]) == (rank, world_size)
    if draws:
        state = {**state, "draws": draws, "shape": shape}
    elif state["draws"]:
        try:
            redeal.check_same_order(state["draws"], loader, samplers, is_own_state)
        except redeal.CannotDealError as error:
            raise ValueError(
                f"can't load this state: it is from the middle of an epoch, and {error}, so "
                "samples would be repeated or skipped. Build the sampler as the saved run did."
            ) from None
    if is_own_state:
        return state
    adapted = _for_other_rank(state, rank, loader, samplers)
    return {**adapted, "rank": rank, "world_size": world_size}


def _check_resumable(state: State, loader: Loader) -> None:
    streams, is_map_style = state["streams"], state["shape"]["kind"] == "map-style"
    cursors = streams["cursors"] if streams and is_map_style else []
    if state["refusal"]:
        reason = state["refusal"]
    elif is_mid_epoch(state) and cursors and len(cursors) != max(1, loader.num_workers):
        reason = (
            f"it is from the middle of an epoch on {len(cursors)} of torch's own workers, whose "
            "batches depend on their number. Set num_workers as the saved run did."
        )
    elif (
        loader.persistent_workers
        and not is_mid_epoch(state)
        and any(cursor["delivered"] and not cursor["ended"] for cursor in cursors)
    ):
        reason = (
            "it is from an epoch that was cut short, on torch's own workers with "
            "persistent_workers=True, and doesn't show how far they had got. Resume from a "
            "checkpoint inside an epoch, or with persistent_workers=False."
        )
    else:
        return
    raise ValueError(f"can't load this state: {reason}")


def check_constructors(state: State, follow_trainers_seed: bool) -> None:
    """Refuses a state whose RemoteDataset would now be built from other random draws."""
    if state["old_seeding"] and follow_trainers_seed:
        raise ValueError(
            "can't resume: a RemoteDataset's constructor draws random numbers, and the release "
            "that began this run seeded it with 0, so it may have chosen other samples. Seed "
            "torch, NumPy and random with 0 just before you make the dataset, and put their "
            "states back afterwards."
        )


def _compare(state: State, shape: Shape, names: Iterable[str]) -> None:
    for name in names:
        if (theirs := state["shape"].get(name)) != (ours := shape.get(name)):
            raise ValueError(
                f"can't load this state: it was saved with {name}={theirs!r}, and this loader has "
                f"{ours!r}. Build the loader as the saved run did, or start without the "
                "state."
            )


def _compare_samplers(state: State, shape: Shape, world_size: int) -> None:
    worlds = state["world_size"], world_size
    if min(worlds) == 1 < max(worlds):
        return  # A single rank needs no DistributedSampler.
    names = ["stateful_samplers", "generators"]
    _compare(state, shape, ["sampler", *names] if is_mid_epoch(state) else names)


def _changes(state: State, loader: Loader, shape: Shape, rank: int, world_size: int) -> list[str]:
    """Describes each change that requires the rest of the epoch to be dealt out again."""
    if not is_mid_epoch(state):
        return []
    values = {
        name: (state["shape"].get(name), shape.get(name)) for name in ("batch_size", "drop_last")
    }
    values["the world size"] = state["world_size"], world_size
    if (draws := state["draws"]) and state["world_size"] == world_size:
        # Ranks that share a model may be grouped in another way.
        ours = redeal.describe(loader)
        replicas = draws["dealer"].get("replicas"), ours.get("replicas")
        if None not in replicas:
            values["the sampler's num_replicas"] = replicas
        if draws["deal"]:
            values["the rank"] = state["rank"], rank
            drops = draws["deal"]["drops_samples"]
            values["the sampler's drop_last"] = drops, ours.get("drops_samples", drops)
    return [f"{name} (from {old} to {new})" for name, (old, new) in values.items() if old != new]


def _for_other_rank(state: State, rank: int, loader: Loader, samplers: Samplers) -> State:
    """Keeps the parts of another rank's state that hold for this rank too."""
    ours = samplers.generators.initial_seeds()
    shared = {name for name, seed in state["seeds"].items() if ours.get(name) == seed}
    draws = state["draws"]
    streams = state["streams"]
    unshared = [s for s in samplers.stateful if not isinstance(s, DistributedSampler)]
    reason = None
    # Even with no gaps in the saved rank's batches, this rank may have had some.
    is_in_order = draws and (draws["deal"] or draws["dealer"].get("in_order", loader.in_order))
    is_by_worker = draws and draws["seeding"] == "worker"
    if is_mid_epoch(state) and draws is None:
        reason = "the positions of that rank's streams"
    elif is_by_worker and (loader.persistent_workers or not shared):
        reason = "the seeds or the state of that rank's workers"
    elif draws and (draws["ahead"] or not is_in_order):
        reason = "batches that were delivered out of order"
    elif draws and not set(draws["at_iter"]) <= shared:
        reason = "a shuffle that differs by rank"
    elif draws and unshared:
        reason = "the state of that rank's sampler"
    if reason:
        raise ValueError(
            f"can't load rank {state['rank']}'s state on rank {rank}: it holds {reason}. "
            "Save a state on each rank, and give each rank its own."
        )
    if unshared and state["samplers"]:
        warn_user(
            f"rank {rank} starts its {type(unshared[0]).__name__} afresh, as the sampler's state "
            f"was saved by rank {state['rank']} of {state['world_size']}. If its order depends on "
            "that state, save one on each rank, and resume at the same world size."
        )
    if draws and rank != state["rank"]:
        draws = {**draws, "skipped": [], "generator_keys": None}
    if draws and not draws["deal"]:
        # This rank's sampler is run from the epoch's start, and gives indices of its own.
        draws = {
            **draws,
            "replay_from": 0,
            "places_before": 0,
            "samplers": None,
            "checksum": None,
            "next_checksum": None,
        }
    return {
        **state,
        "generators": rng_states.only(state["generators"], shared),
        # Persistent streams start afresh, and with the old seed would repeat their first epoch.
        "base_seed": None if state["shape"]["kind"] == "iterable" else state["base_seed"],
        "samplers": None,
        "abandoned": None,
        "draws": draws,
        "streams": _without_checksums(streams) if streams and is_by_worker else None,
        "first_keys": state["first_keys"] if rank == state["rank"] else [],
    }


def _without_checksums(streams: Streams) -> Streams:
    """Keeps only the counts, as this rank's workers made as many batches from other indices."""
    counts = [cursor["delivered"] for cursor in streams["cursors"]]
    return {**streams, "cursors": [StreamCursor(n, unchecked=n).save() for n in counts]}
