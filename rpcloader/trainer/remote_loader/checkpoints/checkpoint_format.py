"""The format of a loader's saved state, and whether one fits the loader that it is given to.

Version 3 is a dict of plain values and tensors:

    version, rank, world_size
    shape       what decides the batches: kind, dataset length, batch size, sampler and so on
    epoch       the number of the epoch that is under way, or else of the next one
    base_seed   of the epoch under way, or the one that persistent workers keep, or None
    seeds       the initial seeds of the torch generators, to tell whether another rank shares them
    generators  the generators' states when it was saved
    samplers    between epochs: the states of stateful samplers
    draws       during an epoch of a map-style dataset: see EpochIndices.to_plain, and for its
                `dealer`, redeal.describe
    streams     for an iterable dataset, and for `seeding="worker"`: a cursor for each stream, and
                whose turn it is
    first_keys  pairs of a generator's name and its key: see generator_keys.py
    old_seeding whether the run began under version 1 or 2, and so keeps their seeds

These may be absent:

    last_step   saved after an epoch's last batch, before the loop saw its end: see EpochNumbers
    abandoned   between epochs: the `draws` of the one before, if it cut a stateful sampler short
    dealer      between epochs: as in `draws`, to tell whether the rank's share has changed
    own_epoch   between epochs: the `epoch` of a sampler that advances it by itself
    persistent_validation   an integration's own: see integrations/lightning.py
    refusal     why a run that resumed from it would repeat or skip samples, and what to do

Versions 1 and 2 lack the keys that `_upgraded` adds.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from rpcloader.errors import warn_user
from rpcloader.introspection.object_graph import optional_attribute
from rpcloader.torch_compat.lengths import map_style_length
from rpcloader.torch_compat.ranks import rank_and_world_size
from rpcloader.trainer.epochs import rng_states
from rpcloader.trainer.epochs.sampling import Samplers, whole_number
from rpcloader.trainer.epochs.stream_cursor import StreamCursor
from rpcloader.trainer.remote_loader.checkpoints import redeal

VERSION = 3
State = dict[str, Any]
Loader = DataLoader[Any]

_KEYS = [
    "rank",
    "world_size",
    "shape",
    "epoch",
    "base_seed",
    "seeds",
    "generators",
    "samplers",
    "draws",
    "streams",
]
# The parts of `shape` that must stay through an epoch.
_DATASET = ("kind", "dataset_length", "num_workers")


def samplers_of(loader: Loader) -> Samplers:
    batch_sampler = loader.batch_sampler
    return Samplers(loader.sampler if batch_sampler is None else batch_sampler, loader)


def rank_of(samplers: Samplers) -> tuple[int, int]:
    """The rank and the world size: the process's, or else those that a sampler was given."""
    rank, world_size = rank_and_world_size()
    for sampler in samplers.all if world_size == 1 else ():
        own = whole_number(sampler, "rank"), whole_number(sampler, "num_replicas")
        if own[0] is not None and own[1] is not None:
            return own[0], own[1]
    return rank, world_size


def shape_of(loader: Loader, samplers: Samplers) -> dict[str, Any]:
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


def is_mid_epoch(state: State) -> bool:
    return state["draws"] is not None or bool(state["streams"] and state["streams"]["under_way"])


def end_epoch(state: State) -> State:
    """The state of a run that leaves the rest of its epoch unread."""
    if not is_mid_epoch(state):
        return state
    draws, streams = state["draws"], state["streams"]
    return state | {
        "epoch": state["epoch"] + 1,
        "draws": None,
        "abandoned": draws if draws and draws["samplers"] is not None else None,
        "streams": streams and streams | {"under_way": False},
    }


def fit(given: Mapping[str, Any], loader: Loader, samplers: Samplers) -> State:
    """The state as it applies to this loader on this rank. Raises ValueError if it can't."""
    state, (rank, world_size) = checked(given), rank_of(samplers)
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
        state |= {"draws": draws, "shape": shape}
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
    return _for_other_rank(state, rank, loader, samplers) | {"rank": rank, "world_size": world_size}


def _check_resumable(state: State, loader: Loader) -> None:
    streams, is_map_style = state["streams"], state["shape"]["kind"] == "map-style"
    cursors = streams["cursors"] if streams and is_map_style else []
    if state.get("refusal"):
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
            "persistent_workers=True, and doesn't show where those had got to. Resume from a "
            "checkpoint inside an epoch, or with persistent_workers=False."
        )
    else:
        return
    raise ValueError(f"can't load this state: {reason}")


def check_constructors(state: State, follow_trainers_seed: bool) -> None:
    if state["old_seeding"] and follow_trainers_seed:
        raise ValueError(
            "can't resume: a RemoteDataset's constructor draws random numbers, and the release "
            "that began this run seeded it with 0, so it may have chosen other samples. Seed "
            "torch, NumPy and random with 0 just before you make the dataset, and put their "
            "states back afterwards."
        )


def _compare(state: State, shape: dict[str, Any], names: Iterable[str]) -> None:
    for name in names:
        if (theirs := state["shape"].get(name)) != shape[name]:
            raise ValueError(
                f"can't load this state: it was saved with {name}={theirs!r}, and this loader has "
                f"{shape[name]!r}. Build the loader as the saved run did, or start without the "
                "state."
            )


def _compare_samplers(state: State, shape: dict[str, Any], world_size: int) -> None:
    worlds = state["world_size"], world_size
    if min(worlds) == 1 < max(worlds):
        return  # A single rank needs no DistributedSampler.
    names = ["stateful_samplers", "generators"]
    _compare(state, shape, ["sampler", *names] if is_mid_epoch(state) else names)


def _changes(
    state: State, loader: Loader, shape: dict[str, Any], rank: int, world_size: int
) -> list[str]:
    """Those for which the rest of an epoch has to be dealt out again."""
    if not is_mid_epoch(state):
        return []
    values = {name: (state["shape"].get(name), shape[name]) for name in ("batch_size", "drop_last")}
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


def checked(given: Mapping[str, Any]) -> State:
    """The state in the present version."""
    version = given.get("version") if isinstance(given, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"can't load this state: it has format version {version}, and this release of "
            f"rpcloader reads up to {VERSION}. Upgrade rpcloader."
        )
    if version not in (1, 2, VERSION) or any(key not in given for key in _KEYS):
        raise ValueError(
            "can't load this state: it is not one that RemoteDataLoader.state_dict() returned, or "
            "parts of it are missing."
        )
    return _upgraded(dict(given)) if version != VERSION else dict(given)


def _upgraded(state: State) -> State:
    added: dict[str, Any] = {
        "seeding": "batch",
        "places_before": 0,
        "skipped": [],
        "deal": None,
        "dealer": {},
        "generator_keys": None,
    }
    draws = {key: added | state[key] for key in ("draws", "abandoned") if state.get(key)}
    return state | draws | {"version": VERSION, "first_keys": [], "old_seeding": True}


def _for_other_rank(state: State, rank: int, loader: Loader, samplers: Samplers) -> State:
    ours = samplers.generators.initial_seeds()
    shared = {name for name, seed in state["seeds"].items() if ours.get(name) == seed}
    draws = state["draws"]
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
        draws = draws | {"skipped": [], "generator_keys": None}
    if draws and not draws["deal"]:
        draws = draws | {"replay_from": 0, "places_before": 0}
        draws |= dict.fromkeys(("samplers", "checksum", "next_checksum"))
    return state | {
        "generators": rng_states.only(state["generators"], shared),
        # Persistent streams that start afresh from it would repeat their first epoch's draws.
        "base_seed": None if state["shape"]["kind"] == "iterable" else state["base_seed"],
        "samplers": None,
        "abandoned": None,
        "draws": draws,
        "streams": _without_checksums(state["streams"]) if is_by_worker else None,
        "first_keys": state["first_keys"] if rank == state["rank"] else [],
    }


def _without_checksums(streams: dict[str, Any]) -> dict[str, Any]:
    """This rank's workers have made as many batches, from indices of its own."""
    counts = [cursor["delivered"] for cursor in streams["cursors"]]
    return streams | {"cursors": [StreamCursor(n, unchecked=n).to_plain() for n in counts]}
