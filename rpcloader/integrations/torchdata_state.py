"""The checkpoints of a served StatefulDataLoader: ours, and those that torchdata wrote.

Ours is the core's checkpoint, with four more keys:

    _IF_MISSING          comes first, for torch.distributed.checkpoint to name if its files lack it
    rpcloader            NOTICE, which marks the checkpoint as ours
    _iterator_finished   whether the loop had seen the epoch end, as in torchdata's
    _snapshot            makes torchdata fail with NOTICE, if it is given this checkpoint

Each rank's state in it has a `torchdata` entry:

    is_spent   whether the epoch's last batch had been delivered
    origin     the checkpoint of torchdata's that gives this epoch's indices, if one does,
               or FIRST_SAMPLER
"""

import copy
import weakref
from collections.abc import Iterable, Iterator
from itertools import islice, repeat
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from rpcloader.integrations.fallback import StandInLoader
from rpcloader.introspection.object_graph import is_stateful
from rpcloader.payload import reducers
from rpcloader.trainer.epochs import rng_states
from rpcloader.trainer.epochs.checkpoint_format import State, Streams, is_mid_epoch, pack, unpack
from rpcloader.trainer.epochs.sampling import samplers_of
from rpcloader.trainer.epochs.stream_cursor import StreamCursor
from rpcloader.trainer.remote_loader.progress import LoaderProgress

Checkpoint = dict[str, Any]

OURS, FINISHED = "rpcloader", "_iterator_finished"
NOTICE = (
    "This checkpoint was written under rpcloader. To resume from it, start the program as "
    "`rpcloader run -- COMMAND`, which needs no other machine, with the flags of the saved run. "
    "To go on without rpcloader, don't load the state of this loader: its epoch then starts again."
)
_IF_MISSING = (
    "If this key is missing, torchdata wrote these files. Load them once without rpcloader, and "
    "save the state of the loader with torch.save, in which form rpcloader can load it"
)
# The origin of a first epoch whose sampler was replaced after it had begun.
FIRST_SAMPLER: Checkpoint = {"first_sampler": True}
# For the index sampler of such a loader: a copy of it from before the replacement.
first_samplers: weakref.WeakKeyDictionary[Any, Iterable[Any]] = weakref.WeakKeyDictionary()


def save(
    progress: LoaderProgress,
    plain: DataLoader[Any],
    origin: Checkpoint | None,
    is_read: bool,
    framework_pass: int | None,
) -> Checkpoint:
    state = progress.save(for_rest_of_epoch(plain, origin))
    is_spent = is_read and not is_mid_epoch(state)
    if is_spent and origin:
        state, origin = progress.save(plain), None
    return wrap({**state, "framework_pass": framework_pass}, is_spent, origin)


def wrap(state: State, is_spent: bool = False, origin: Checkpoint | None = None) -> Checkpoint:
    # `is_spent` stands in for `last_step`, with which the core would guess where the loop resumes.
    state = {**state, "last_step": None, "torchdata": {"is_spent": is_spent, "origin": origin}}
    # torchdata checks the names of the workers first, and shows any that it doesn't expect.
    notices = {_IF_MISSING: 0, OURS: NOTICE, "_snapshot": {"_worker_snapshots": {NOTICE: 0}}}
    return notices | pack(state)


def entry_in(ours: Checkpoint, plain: DataLoader[Any]) -> dict[str, Any]:
    entry = unpack(ours, *samplers_of(plain).rank())["torchdata"]
    assert entry is not None
    return entry


def obstacle(plain: DataLoader[Any], given: Checkpoint | None) -> str | None:
    """Returns the reason why the nodes could not resume this loader as torchdata does, if any."""
    if isinstance(plain.dataset, IterableDataset):
        saved_workers = _parse(given).num_workers if given else plain.num_workers
        if saved_workers != plain.num_workers:
            return f"its checkpoint is for {saved_workers} workers, and it has {plain.num_workers}."
    elif is_stateful(plain.dataset):
        return "its map-style dataset has a state_dict(), which only torchdata's workers save."
    elif given:
        state = _parse(given).main["_sampler_iter_state"]
        return iterator_obstacle(samplers_of(plain).outermost, state)
    return None


def iterator_obstacle(sampler: Any, state: Any) -> str | None:
    """Like `obstacle`, for the `state_dict()` of a sampler's iterator. None is for no state."""
    # An iterator that is the sampler itself is saved as a sampler.
    if state is None or (isinstance(sampler, Iterator) and is_stateful(sampler)):
        return None
    if getattr(type(sampler).__iter__, "__module__", "").startswith("torchdata."):
        # These iterators hold only a position, the sampler's generator and an inner iterator.
        inner = getattr(sampler, "sampler", None)
        return iterator_obstacle(inner, state.get("sampler_iter_state"))
    return (
        f"the iterator of its {type(sampler).__name__} has a state, which rpcloader would not "
        "save. Move state_dict() and load_state_dict() to the sampler."
    )


class _Snapshot(NamedTuple):
    """A checkpoint of torchdata's, which has one layout with workers and another without."""

    num_workers: int
    main: dict[str, Any]
    workers: list[dict[str, Any]]
    # How many batches had been delivered at the snapshot, and how many since.
    step: int
    steps_since: int
    next_worker: int

    @property
    def has_stream_states(self) -> bool:
        return any(_stream_state(worker) for worker in self.workers)


def _parse(given: Checkpoint) -> _Snapshot:
    try:
        if "_snapshot" not in given:
            return _Snapshot(0, given, [given], given["_num_yielded"], 0, 0)
        snapshot = given["_snapshot"]
        main = snapshot["_main_snapshot"]
        count, step = main["_num_workers"], snapshot["_snapshot_step"]
        workers = [snapshot["_worker_snapshots"][f"worker_{n}"] for n in range(count)]
        next_worker = (snapshot["_last_yielded_worker_id"] + 1) % count
        return _Snapshot(count, main, workers, step, given["_steps_since_snapshot"], next_worker)
    except KeyError as error:
        raise ValueError(
            f"can't load this state: it lacks {error}, so it is not one that the state_dict() of "
            "torchdata 0.11's StatefulDataLoader returned."
        ) from None


def for_rest_of_epoch(plain: DataLoader[Any], given: Checkpoint | None) -> DataLoader[Any]:
    """Returns a copy of the loader whose epoch is what `given` has left. None leaves it whole."""
    if given is None:
        return plain
    rest, name = StandInLoader(plain), index_sampler_name(plain)
    sampler = getattr(plain, name)
    if given.keys() != FIRST_SAMPLER.keys():
        vars(rest)[name] = _RestOfEpoch(sampler, _parse(given))
    elif sampler in first_samplers:
        vars(rest)[name] = first_samplers[sampler]
    else:
        raise ValueError(
            "can't load this state: it is from the first epoch of a loader that Accelerate had "
            "prepared with use_seedable_sampler=True. Prepare this one in the same way first."
        )
    return rest


def index_sampler_name(loader: DataLoader[Any]) -> str:
    return "sampler" if loader.batch_sampler is None else "batch_sampler"


class _RestOfEpoch:
    """A sampler that restores the real one as torchdata does, and gives what that has left.

    Our checkpoints within this epoch replay it, so the real sampler is hidden from the core.
    """

    def __init__(self, source: Iterable[Any], snapshot: _Snapshot) -> None:
        self._source: Any = source
        self._snapshot = snapshot

    def __iter__(self) -> Iterator[Any]:
        main, skipped = copy.deepcopy(self._snapshot.main), self._snapshot.steps_since
        if is_stateful(self._source):
            self._source.load_state_dict(main["_index_sampler_state"])
        indices = iter(self._source)
        if main["_sampler_iter_state"] is not None:
            indices.load_state_dict(main["_sampler_iter_state"])
        elif not is_stateful(self._source):
            skipped += main["_sampler_iter_yielded"]
        if sum(1 for _ in islice(indices, skipped)) < skipped:
            raise ValueError("can't resume: the sampler ends before the checkpoint's position.")
        for first in islice(indices, 1):
            yield from repeat(first, 1 + _padding(self._snapshot))
        yield from indices


def _padding(snapshot: _Snapshot) -> int:
    """Returns how often to repeat the first batch, so that each gets the same worker as before."""
    return (snapshot.step + snapshot.steps_since) % max(1, snapshot.num_workers)


def adopt(given: Checkpoint, plain: DataLoader[Any], progress: LoaderProgress) -> int | None:
    """Prepares to go on from torchdata's checkpoint. Returns how many batches to drop at first.

    None means that the checkpoint is from a finished epoch which leaves nothing to later ones.
    """
    snapshot = _parse(given)
    if not isinstance(plain.dataset, IterableDataset):
        return _padding(snapshot)
    has_states, is_continued = snapshot.has_stream_states, plain.persistent_workers
    if given[FINISHED] and not (has_states and (is_continued or not plain.num_workers)):
        return None
    streams: Streams = {
        "under_way": True,
        "turn": snapshot.next_worker if has_states else 0,
        "shared_seed": snapshot.main["_shared_seed"],
        "cursors": [_cursor(worker).save() for worker in snapshot.workers],
    }
    base_seed = snapshot.main["_base_seed"] if plain.num_workers else rng_states.draw_seed(None)
    progress.load(plain, {**progress.save(plain), "base_seed": base_seed, "streams": streams})
    # Like torchdata, read a stream that has no state again from its start.
    return snapshot.steps_since + (0 if has_states else snapshot.step)


def _stream_state(worker: dict[str, Any]) -> dict[str, Any]:
    iterator = (worker["fetcher_state"] or {}).get("dataset_iter_state")
    states = {"dataset": worker["dataset_state"], "iterator": iterator}
    return {role: state for role, state in states.items() if state is not None}


def _cursor(worker: dict[str, Any]) -> StreamCursor:
    """The state is in the form that usercode/loading/stream_reader.py gives it."""
    if not (state := _stream_state(worker)):
        return StreamCursor()
    rest = {"ended": worker["fetcher_state"]["fetcher_ended"], "generators": {}}
    return StreamCursor(state=reducers.dumps(state | rest))
