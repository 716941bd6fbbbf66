"""Lets an integration adapt saving and resuming to its framework's training loop."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

from rpcloader.trainer.epochs.checkpoint_format import State, is_mid_epoch, pack
from rpcloader.trainer.epochs.sampling import Loader
from rpcloader.trainer.remote_loader.progress import LoaderProgress

StartEpoch = Callable[[], Iterator[Any]]


class TrainingLoop(Protocol):
    """Each method returns None, for the usual behaviour, unless its framework is the caller."""

    def save(self, loader: Loader, progress: LoaderProgress) -> State | None: ...

    def resume(
        self, loader: Loader, progress: LoaderProgress, start: StartEpoch
    ) -> Iterator[Any] | None: ...


registered: dict[str, TrainingLoop] = {}

# Lightning Fabric counts a loader's passes in order to call `set_epoch`, and doesn't save that
# count. These hold its count for each loader, and the count from a checkpoint until it is used.
_begun_passes: weakref.WeakKeyDictionary[Loader, int] = weakref.WeakKeyDictionary()
_loaded_passes: weakref.WeakKeyDictionary[Loader, int] = weakref.WeakKeyDictionary()


def begin_pass(loader: Loader, count: int) -> int:
    """Returns the number of the pass that is starting: `count`, or that of a loaded checkpoint."""
    number = _loaded_passes.pop(loader, count)
    _begun_passes[loader] = number + 1
    return number


def pass_to_resume(loader: Loader, is_under_way: bool) -> int | None:
    """Returns the number that a resumed run should give its first pass, if they are counted."""
    if loader in _loaded_passes:
        return _loaded_passes[loader]
    return _begun_passes[loader] - is_under_way if loader in _begun_passes else None


def note_load(loader: Loader, progress: LoaderProgress) -> None:
    _loaded_passes.pop(loader, None)
    if progress.resume:
        count = progress.resume.state["framework_pass"]
        _loaded_passes[loader] = progress.resume.state["epoch"] if count is None else count


def state_for_loop(loader: Loader, progress: LoaderProgress) -> State | None:
    """Returns the state that the calling framework's loop needs, if such a loop is the caller."""
    return next(filter(None, (loop.save(loader, progress) for loop in registered.values())), None)


def save(loader: Loader, progress: LoaderProgress) -> dict[str, Any]:
    if state := state_for_loop(loader, progress):
        return pack(state)
    state = progress.save(loader)
    return pack({**state, "framework_pass": pass_to_resume(loader, is_mid_epoch(state))})


def load(loader: Loader, progress: LoaderProgress, checkpoint: Mapping[str, Any]) -> None:
    progress.load(loader, checkpoint)
    note_load(loader, progress)


def iterate(loader: Loader, progress: LoaderProgress, start: StartEpoch) -> Iterator[Any]:
    for loop in registered.values():
        if (iterator := loop.resume(loader, progress, start)) is not None:
            return iterator
    return start()
