"""The format of a loader's checkpoint: what it holds, and how it is packed, opened and upgraded.

A `State` describes one rank. `state_dict()` returns it packed like this:

    {"version": 3, "rank_2": (state,), "any_rank": (state,)}

That shape is for torch.distributed.checkpoint, which flattens nested dicts into keys and can load
only the keys that a new loader's checkpoint has too. It leaves a tuple whole, so the keys are the
same at every moment. Of a key that several ranks have it keeps one rank's value, so each rank's
state survives under "rank_N", and "any_rank" serves a run of another world size.

A bare state of version 1, 2 or 3 opens too. Every value loads under `weights_only=True`.
"""

from collections.abc import Mapping
from typing import Any, Literal, TypedDict, cast

from rpcloader.trainer.epochs.rng_states import States
from rpcloader.trainer.epochs.sampling import Seeding

VERSION = 3
_ANY_RANK = "any_rank"


class Shape(TypedDict):
    """The options of a loader that decide which samples make up its batches."""

    kind: Literal["iterable", "map-style"]
    dataset_length: int | None
    batch_size: int | None
    drop_last: bool
    # The class name of the innermost sampler.
    sampler: str
    # None for a map-style dataset.
    num_workers: int | None
    # How many samplers have a `state_dict`, and how many generators the loader and samplers hold.
    stateful_samplers: int
    generators: int


class Dealer(TypedDict, total=False):
    """How the samplers split an epoch among the ranks. Version 1 recorded none of it."""

    in_order: bool
    # Why the epoch can't be dealt out again. The keys below are absent if this one is present.
    obstacle: str
    length: int
    rank: int
    replicas: int
    drops_samples: bool
    # Only a DistributedSampler has these two.
    shuffle: bool
    seed: int


class Skipped(TypedDict):
    """A sample that `skip_errors` left out of the batch at `position`."""

    position: int
    index: Any
    cause: str


class Draws(TypedDict):
    """How far a map-style epoch has come, and how to make its sampler draw the same again."""

    # Every batch below `delivered` has reached the loop, and so have those in `ahead`.
    delivered: int
    ahead: list[int]
    skipped: list[Skipped]
    # How often the sampler was drawn from, including a draw that found its end.
    drawn: int
    seeding: Seeding
    generator_keys: list[tuple[str, int]] | None
    dealer: Dealer
    # The fields of the Deal that has replaced the samplers, if the epoch was dealt out again.
    deal: dict[str, Any] | None
    # A resumed run draws again from this position. The next two values are from that moment.
    replay_from: int
    samplers: list[Any] | None
    places_before: int
    sampler_epoch: int | None
    # The states of the generators that the sampler used, before `iter()` and its first draw.
    at_iter: States
    at_first_draw: States
    # Checksums of the indices: of the batches that are drawn again, and of the next batch.
    checksum: int | None
    next_checksum: int | None


class Streams(TypedDict):
    """Where an iterable dataset's streams stand, or the workers of `seeding="worker"`."""

    under_way: bool
    # The stream that gives the next batch.
    turn: int
    shared_seed: int | None
    # Each holds the fields of a StreamCursor, with its bytes as text.
    cursors: list[dict[str, Any]]


class State(TypedDict):
    """Where one rank's loader stands."""

    version: int
    rank: int
    world_size: int
    shape: Shape
    # The number of the epoch that is under way, or else of the next one.
    epoch: int
    # The seed of the epoch that is under way, or the one that persistent workers keep.
    base_seed: int | None
    # The torch generators' initial seeds, which tell whether another rank was seeded alike.
    seeds: dict[str, int]
    generators: States
    # Pairs of a generator's name and its key, as generator_keys.py explains.
    first_keys: list[tuple[str, int]]
    # Whether the run began under version 1 or 2, and so keeps their way of seeding.
    old_seeding: bool
    draws: Draws | None
    streams: Streams | None

    # The next five are set only between epochs. This one holds the stateful samplers' states.
    samplers: list[Any] | None
    # Shows whether the rank's share of an epoch has changed since.
    dealer: Dealer | None
    # The `epoch` attribute of a sampler that advances it by itself.
    own_epoch: int | None
    # The draws of the epoch before, if the loop cut a stateful sampler short.
    abandoned: Draws | None
    # The numbers given to `set_epoch`, if the loop had the last batch and had not yet seen the end.
    last_step: dict[str, int | str] | None

    # Integrations set the rest. Whether a validation loader with persistent workers was in use.
    persistent_validation: bool
    # Why a run that resumed from this state would repeat or skip samples, and what to do instead.
    refusal: str | None
    # Lightning Fabric's number for the pass that a resumed run starts with.
    framework_pass: int | None
    # What a StatefulDataLoader needs as well. See integrations/torchdata_state.py.
    torchdata: dict[str, Any] | None


# The keys that earlier versions may lack, and the values that they then stand for.
_LATER_KEYS: dict[str, Any] = {
    "first_keys": [],
    "old_seeding": True,
    "dealer": None,
    "own_epoch": None,
    "abandoned": None,
    "last_step": None,
    "persistent_validation": False,
    "refusal": None,
    "framework_pass": None,
    "torchdata": None,
}
_LATER_KEYS_OF_DRAWS: dict[str, Any] = {
    "seeding": "batch",
    "places_before": 0,
    "skipped": [],
    "deal": None,
    "dealer": {},
    "generator_keys": None,
    "next_checksum": None,
}


def pack(state: State) -> dict[str, Any]:
    """Returns the checkpoint that the user saves. A pickle of it holds the state only once."""
    return {"version": VERSION, f"rank_{state['rank']}": (state,), _ANY_RANK: (state,)}


def unpack(checkpoint: Mapping[str, Any], rank: int = 0, world_size: int = 1) -> State:
    """Returns the state that this rank should resume from, in the present version.

    That is the rank's own, if the checkpoint has one from the same world size. At another world
    size all ranks take the same state, so that they agree on what is left of the epoch.
    """
    version = checkpoint.get("version") if isinstance(checkpoint, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"can't load this state: it has format version {version}, and this release of "
            f"rpcloader reads up to {VERSION}. Upgrade rpcloader."
        )
    saved = checkpoint if version in (1, 2, VERSION) else {}
    if _ANY_RANK in saved:
        (saved,) = checkpoint[_ANY_RANK]
        if saved.get("world_size") == world_size:
            (saved,) = checkpoint.get(f"rank_{rank}", (saved,))
    state: dict[str, Any] = {**_LATER_KEYS, **saved, "version": VERSION}
    if State.__annotations__.keys() - state.keys():
        raise ValueError(
            "can't load this state: it is not one that RemoteDataLoader.state_dict() returned, or "
            "parts of it are missing."
        )
    for key in ("draws", "abandoned"):
        state[key] = state[key] and _LATER_KEYS_OF_DRAWS | state[key]
    return cast(State, state)


def is_mid_epoch(state: State) -> bool:
    return state["draws"] is not None or bool(state["streams"] and state["streams"]["under_way"])


def end_epoch(state: State) -> State:
    """Returns the state of a run that leaves the rest of its epoch unread."""
    if not is_mid_epoch(state):
        return state
    draws, streams = state["draws"], state["streams"]
    return {
        **state,
        "epoch": state["epoch"] + 1,
        "draws": None,
        "abandoned": draws if draws and draws["samplers"] is not None else None,
        "streams": {**streams, "under_way": False} if streams else None,
    }
