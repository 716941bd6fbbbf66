"""Serves torchdata's StatefulDataLoader, under `install()` and `make_remote`.

That class keeps one iterator, and asks it for `state_dict()`. Only the iterator is replaced, so
torchdata still decides when an epoch starts. As in torchdata, a checkpoint from an epoch's last
step resumes with an empty pass, unless the loop had seen that epoch end.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from types import ModuleType
from typing import Any, NoReturn, cast

import wrapt
from torch.utils.data import DataLoader, IterableDataset

from rpcloader.errors import DatasetMismatchError, RpcLoaderError
from rpcloader.integrations import torchdata_state
from rpcloader.integrations.fallback import StandInLoader
from rpcloader.integrations.serving import ServedIterator, ServedLoader, served_loader
from rpcloader.integrations.torchdata_state import FINISHED, FIRST_SAMPLER, OURS, Checkpoint
from rpcloader.introspection.object_graph import is_stateful
from rpcloader.torch_compat import torch_internals
from rpcloader.torch_compat.seeding import global_states, set_global_states
from rpcloader.trainer.epochs.sampling import samplers_of
from rpcloader.trainer.remote_loader import training_loops
from rpcloader.trainer.remote_loader.core import LoaderCore
from rpcloader.trainer.remote_loader.iterator import LoaderIterator
from rpcloader.trainer.remote_loader.loader import RemoteDataLoader, core_of, options_of

# These packages' samplers start a pass again exactly, once their generators have been put back.
_REWINDABLE = ("builtins", "torch", "torchdata", "accelerate")
_CANNOT_RESUME = (
    "this loader has loaded a checkpoint that was written on the nodes, but it can't be sent to "
    "them now, and torchdata's workers can't go on from that checkpoint. Mend the cause that the "
    "warning names, or resume without this loader's state."
)


def install(module: ModuleType) -> None:
    kind = module.StatefulDataLoader
    get_iterator, load = kind._get_iterator, kind.load_state_dict

    @functools.wraps(get_iterator)
    def _get_iterator(loader: Any) -> Any:
        return _start(loader, get_iterator, keeps_workers=False)

    @functools.wraps(load)
    def load_state_dict(loader: Any, state_dict: Checkpoint) -> None:
        if OURS in state_dict:
            _load_ours(loader, state_dict)
        load(loader, state_dict)

    kind._get_iterator, kind.load_state_dict = _get_iterator, load_state_dict


class _UnsendableError(RpcLoaderError):
    """The dataset can't be sent. This reaches the user only from an epoch that starts late."""


class _UnsavedStateError(DatasetMismatchError):
    """The index sampler has returned an iterator with a state that we would not save."""

    iterator: Iterator[Any]


def _refuse_unsaved_state(sampler: object, iterator: Any) -> None:
    state = iterator.state_dict() if is_stateful(iterator) else None
    if cause := torchdata_state.iterator_obstacle(sampler, state):
        error = _UnsavedStateError(cause)
        error.iterator = iterator
        raise error


class _Begun(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A sampler on which iter() has been called already. Another call could advance a shuffle."""

    def __init__(self, sampler: Iterable[Any], iterator: Iterator[Any]) -> None:
        super().__init__(sampler)
        self._self_begun = [iterator]

    def __iter__(self) -> Iterator[Any]:
        return self._self_begun.pop() if self._self_begun else iter(self.__wrapped__)


def _with_first_pass(
    get_iterator: Callable[[Any], Any], loader: Any, sampler: Iterable[Any]
) -> Iterator[Any]:
    """Starts torchdata's workers, with `sampler` as the index sampler for just one epoch."""
    name = torchdata_state.index_sampler_name(loader)
    own, vars(loader)[name] = getattr(loader, name), sampler
    try:
        iterator = get_iterator(loader)
    finally:
        vars(loader)[name] = own
    iterator._index_sampler = loader._index_sampler
    return cast(Iterator[Any], iterator)


class _MadeRemote:
    """Does ServedLoader's job for a loader from `make_remote`, which never falls back."""

    def core(self, loader: Any) -> LoaderCore:
        return core_of(loader)

    def copy_of(self, loader: Any) -> DataLoader[Any]:
        return StandInLoader(loader)

    def start_epoch(self, loader: Any, plain: DataLoader[Any]) -> LoaderIterator:
        core, options = core_of(loader), options_of(loader)
        return core.start_epoch(plain, options, core.current_version(plain, options))

    def leave_local(self, loader: Any, cause: str) -> NoReturn:
        raise RpcLoaderError(f"the nodes can't serve this {type(loader).__name__}: {cause}")

    def refuse(self, loader: Any, error: DatasetMismatchError) -> NoReturn:
        raise error


Host = ServedLoader | _MadeRemote


def _host_of(loader: Any) -> Host | None:
    return _MadeRemote() if isinstance(loader, RemoteDataLoader) else served_loader(loader)


def _load_ours(loader: Any, state: Checkpoint) -> None:
    """Loads now, and not at `iter()` as torchdata does, since loading sets torch's generator."""
    host = _host_of(loader)
    if host is None:
        raise ValueError(f"this loader is not being served. {torchdata_state.NOTICE}")
    plain, progress = host.copy_of(loader), host.core(loader).progress
    origin = torchdata_state.entry_in(state, plain)["origin"]
    progress.load(torchdata_state.for_rest_of_epoch(plain, origin), state)
    training_loops.note_load(loader, progress)


def _start(loader: Any, get_iterator: Callable[[Any], Any], keeps_workers: bool) -> Any:
    """Chooses between the nodes and torchdata's workers, which `get_iterator` starts.

    `keeps_workers` is True for the next epoch of persistent workers.
    """
    host, state = _host_of(loader), loader.next_iter_state
    if host is None:
        return get_iterator(loader)
    core, is_ours = host.core(loader), bool(state and OURS in state)
    has_new_workers = loader.persistent_workers and not (keeps_workers or core.progress.resume)
    if not is_ours and (state or has_new_workers):
        core.start_over()  # torchdata would start new workers, with new seeds.
    loader.next_iter_state = None
    iterator = StatefulIterator(host, loader, get_iterator, None if is_ours else state)
    try:
        if cause := torchdata_state.obstacle(iterator.plain, iterator.given):
            host.leave_local(loader, cause)
        elif iterator.resume(loader, state) if is_ours else iterator.start(loader):
            return iterator
    except _UnsavedStateError as error:
        host.refuse(loader, error)
        core.close()
        begun = _Begun(samplers_of(iterator.plain).outermost, error.iterator)
        get_iterator = functools.partial(_with_first_pass, get_iterator, sampler=begun)
    if core.progress.resume and not iterator.given:
        raise RpcLoaderError(_CANNOT_RESUME)
    core.start_over()
    loader.next_iter_state = state
    return get_iterator(loader)


class StatefulIterator(ServedIterator):
    """One epoch, with the `_finished` and `state_dict()` that torchdata expects of an iterator."""

    def __init__(
        self, host: Host, loader: Any, get_iterator: Callable[[Any], Any], given: Checkpoint | None
    ) -> None:
        """`given` is a checkpoint that torchdata wrote, if the epoch is to go on from one."""
        super().__init__(iter(()), None)
        self.plain, self.given = host.copy_of(loader), given
        # Only the sampler's real iterator shows whether it has a state.
        vars(self.plain)["check_index_iterator"] = _refuse_unsaved_state
        self._host, self._core, self._get_iterator = host, host.core(loader), get_iterator
        self._loader = weakref.ref(loader)  # The loader holds this iterator.
        # The checkpoint of torchdata's that gives this epoch's indices, or FIRST_SAMPLER.
        self._origin: Checkpoint | None = None
        self._finished = self._is_read = False

    def note_first_sampler(self, sampler: Iterable[Any]) -> None:
        """Takes a copy of the index sampler as this epoch found it, since it has been changed."""
        torchdata_state.first_samplers[samplers_of(self.plain).outermost] = sampler
        self._origin = FIRST_SAMPLER

    def resume(self, loader: Any, state: Checkpoint) -> bool:
        """Goes on from a checkpoint of ours, which the core has loaded already."""
        entry = torchdata_state.entry_in(state, self.plain)
        if not entry["is_spent"]:
            self._origin = entry["origin"]
            return self.start(loader)
        self._finished, self._is_read = state[FINISHED], True
        if not self._finished and self._core.progress.resume:
            # The saved run went on to draw from the generators before its next epoch began.
            self._core.progress.resume.restore_generators(self.plain)
        return True

    def start(self, loader: Any) -> bool:
        """Returns False if the nodes can't take the epoch."""
        progress, given, samplers = self._core.progress, self.given, samplers_of(self.plain)
        before = samplers.generators.states(), samplers.epoch
        is_started = self._take_over(loader, given) if given else self._start_epoch(loader)
        if is_started and not self._is_read and (given or not progress.resume):
            self._fall_back = functools.partial(self._on_torchdatas_workers, loader, *before)
        return is_started

    def _start_epoch(self, loader: Any) -> bool:
        host, rest = self._host, torchdata_state.for_rest_of_epoch(self.plain, self._origin)

        def start() -> Iterator[Any]:
            if (epoch := host.start_epoch(loader, rest)) is None:
                raise _UnsendableError(_CANNOT_RESUME)
            return epoch

        try:
            if self.given or self._origin:
                self._epoch = start()
            else:  # Lightning's fit loop may load a checkpoint here, or put the start off.
                self._epoch = training_loops.iterate(loader, self._core.progress, start)
        except _UnsendableError:
            return False
        return True

    def _take_over(self, loader: Any, given: Checkpoint) -> bool:
        """Goes on from a checkpoint that torchdata wrote."""
        self._finished = self._is_read = given[FINISHED]
        unwanted = torchdata_state.adopt(given, self.plain, self._core.progress)
        if unwanted is None:
            return True
        if not isinstance(self.plain.dataset, IterableDataset):
            self._origin = given
        if not self._start_epoch(loader):
            return False
        try:
            for _ in islice(self._epoch, None if self._finished else unwanted):
                self._is_read = True
        except DatasetMismatchError as error:
            self._host.refuse(loader, error)
            self._core.close()
            return False
        return True

    def _on_torchdatas_workers(
        self,
        loader: Any,
        generators: dict[str, Any],
        epoch: int | None,
        error: DatasetMismatchError,
    ) -> Iterator[Any]:
        """torchdata must draw the indices itself to save their state, so the epoch starts again."""
        origin = None if self.given else self._origin
        samplers = samplers_of(torchdata_state.for_rest_of_epoch(self.plain, origin))
        can_rewind = samplers.epoch == epoch and all(
            type(each).__module__.partition(".")[0] in _REWINDABLE
            and not isinstance(each, Iterator)
            for each in samplers.all
        )
        if not (can_rewind or self.given):
            raise error
        self._host.refuse(loader, error)
        self._core.close()
        present = global_states()
        samplers.generators.set_states(generators)
        loader.next_iter_state = self.given
        iterator = _with_first_pass(self._get_iterator, loader, samplers.outermost)
        set_global_states(present)
        return iterator

    def __next__(self) -> Any:
        try:
            batch = super().__next__()
        except StopIteration:
            self._finished = self._is_read = True
            raise
        self._is_read = True
        return batch

    def __len__(self) -> int:
        return len(self.plain)

    def close(self) -> None:
        if isinstance(self._epoch, LoaderIterator):
            self._epoch.close()

    def restart(self, loader: Any) -> None:
        """With persistent workers. torchdata reads `loader._iterator` again after this call."""
        if torch_internals.is_torch_iterator(self._epoch):
            self._finished = False
            torch_internals.reset_iterator(self._epoch, loader)
        else:
            self.close()
            loader._iterator = _start(loader, self._get_iterator, keeps_workers=True)

    def state_dict(self) -> Checkpoint:
        if torch_internals.is_torch_iterator(self._epoch):
            return dict(self._epoch.state_dict())
        loader, is_read = self._loader(), self._is_read
        count = None
        if loader is not None:
            count = training_loops.pass_to_resume(loader, is_read and not self._finished)
        with self._core.saving() as progress:
            # Lightning's loop knows better than the loader which batches it has trained on.
            state = None if self._origin else training_loops.state_for_loop(self.plain, progress)
            if state:
                return torchdata_state.wrap(state) | {FINISHED: False}
            saved = torchdata_state.save(progress, self.plain, self._origin, is_read, count)
        return saved | {FINISHED: self._finished}
