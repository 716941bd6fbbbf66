"""Lets an integration adapt saving and resuming to its framework's training loop."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

from rpcloader.trainer.epochs.checkpoint_format import State, pack
from rpcloader.trainer.epochs.sampling import Loader
from rpcloader.trainer.remote_loader.progress import LoaderProgress

StartEpoch = Callable[[], Iterator[Any]]


class TrainingLoop(Protocol):
    """Each method returns None unless this framework's loop is the caller and needs something."""

    def save(self, loader: Loader, progress: LoaderProgress) -> State | None: ...

    def resume(
        self, loader: Loader, progress: LoaderProgress, start: StartEpoch
    ) -> Iterator[Any] | None: ...


registered: dict[str, TrainingLoop] = {}


def save(loader: Loader, progress: LoaderProgress) -> dict[str, Any]:
    for loop in registered.values():
        if state := loop.save(loader, progress):
            return pack(state)
    return pack(progress.save(loader))


def iterate(loader: Loader, progress: LoaderProgress, start: StartEpoch) -> Iterator[Any]:
    for loop in registered.values():
        if (iterator := loop.resume(loader, progress, start)) is not None:
            return iterator
    return start()
