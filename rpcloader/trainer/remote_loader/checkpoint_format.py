"""The format of a loader's saved state, and whether one fits the loader that it is given to.

Version 1 is a dict of plain values and tensors:

    version, rank, world_size
    shape       what decides the batches: kind, dataset length, batch size, sampler and so on
    epoch       the number of the epoch that is under way, or else of the next one
    base_seed   of the epoch under way, or the one that persistent workers keep, or None
    seeds       the initial seeds of the torch generators, to tell whether another rank shares them
    generators  the generators' states when it was saved
    samplers    between epochs: the states of stateful samplers
    draws       during an epoch of a map-style dataset: see EpochIndices.to_plain
    streams     for an iterable dataset: a cursor for each stream, and whose turn it is

These may be absent:

    last_step   saved after an epoch's last batch, before the loop saw its end: see EpochNumbers
    abandoned   between epochs: the `draws` of the one before, if it cut a stateful sampler short
    persistent_validation   whether Lightning had a validation loader with persistent workers
"""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from rpcloader.payload.object_graph import optional_attribute
from rpcloader.torch_compat.lengths import map_style_length
from rpcloader.torch_compat.ranks import rank_and_world_size
from rpcloader.trainer.epochs import rng_states
from rpcloader.trainer.epochs.sampling import Samplers, whole_number

VERSION = 1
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
# Between epochs, the rest may change: the batch size, say.
_ALWAYS_COMPARED = ("kind", "stateful_samplers", "generators")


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
    mid_epoch = is_mid_epoch(state)
    for name, ours in shape_of(loader, samplers).items():
        theirs = state["shape"].get(name)
        if theirs != ours and (mid_epoch or name in _ALWAYS_COMPARED):
            raise ValueError(
                f"can't load this state: it was saved with {name}={theirs!r}, and this loader has "
                f"{ours!r}. Build the loader as the saved run did, or start without the state."
            )
    if mid_epoch and state["world_size"] != world_size:
        raise ValueError(
            f"can't load this state: it is from the middle of an epoch at world size "
            f"{state['world_size']}, and the world size here is {world_size}. Resume at the same "
            "world size (set up torch.distributed first), or from a state saved between epochs."
        )
    if (state["rank"], state["world_size"]) == (rank, world_size):
        return state
    return _for_other_rank(state, rank, samplers) | {"rank": rank, "world_size": world_size}


def checked(given: Mapping[str, Any]) -> State:
    version = given.get("version") if isinstance(given, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"can't load this state: it has format version {version}, and this release of "
            f"rpcloader reads up to {VERSION}. Upgrade rpcloader."
        )
    if version != VERSION or any(key not in given for key in _KEYS):
        raise ValueError(
            "can't load this state: it is not one that RemoteDataLoader.state_dict() returned, or "
            "parts of it are missing."
        )
    return dict(given)


def _for_other_rank(state: State, rank: int, samplers: Samplers) -> State:
    ours = samplers.generators.initial_seeds()
    shared = {name for name, seed in state["seeds"].items() if ours.get(name) == seed}
    draws = state["draws"]
    reason = None
    if is_mid_epoch(state) and draws is None:
        reason = "the positions of that rank's streams"
    elif draws and draws["ahead"]:
        reason = "batches that were delivered out of order"
    elif draws and not set(draws["at_iter"]) <= shared:
        reason = "a shuffle that differs by rank"
    elif draws and any(not isinstance(s, DistributedSampler) for s in samplers.stateful):
        reason = "the state of that rank's sampler"
    if reason:
        raise ValueError(
            f"can't load rank {state['rank']}'s state on rank {rank}: it holds {reason}. "
            "Save a state on each rank, and give each rank its own."
        )
    if draws:
        draws = draws | {"replay_from": 0, "samplers": None, "checksum": None}
    return state | {
        "generators": rng_states.only(state["generators"], shared),
        "base_seed": state["base_seed"] if draws else None,
        "samplers": None,
        "abandoned": None,
        "draws": draws,
        "streams": None,
    }
