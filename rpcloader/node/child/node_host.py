"""Holds the dataset on a node, in a process that is first given the trainer's settings."""

import bdb
import functools
from types import ModuleType
from typing import NoReturn

from rpcloader.errors import RpcLoaderError
from rpcloader.introspection.object_graph import Parts, code_parts, data_parts, walk
from rpcloader.net.messages import Description, Failure
from rpcloader.node.shared import posix
from rpcloader.payload import exceptions, steps
from rpcloader.torch_compat import torch_internals
from rpcloader.usercode.loading.dataset_host import BuildingHost
from rpcloader.usercode.restore import environment, importer, library_state

_NO_DEBUGGER = (
    "a debugger was started on a data node, which has no terminal. To stop there, load in the "
    'trainer\'s own process with workers="inline" (for `rpcloader run`, --workers inline), or make '
    "one batch there with a RemoteDataLoader's replay()."
)
_CUDA_IN_A_FORK = (
    "This worker is a fork of a process that had set up CUDA, which no fork survives. The "
    "dataset's constructor, `setup` or an import did that. Leave CUDA alone until the first sample "
    'or call, or pass multiprocessing_context="spawn".'
)
_MAX_KNOWN_DEPTH, _MAX_KNOWN_PARTS = 5, 20_000


class NodeHost(BuildingHost):
    """A BuildingHost that applies the trainer's settings, and notes the threads a build starts."""

    def __init__(self) -> None:
        super().__init__()
        self._threads: set[str] = set()
        self._setups_run: set[int] = set()

    def enter(self, step: steps.Environment) -> None:
        environment.enter(step)

    def set_up(self, setup: steps.Setup) -> None:
        if setup.digest not in self._setups_run:  # Each handle in a wrapper repeats the step.
            self._setups_run.add(setup.digest)
            with library_state.suspended():  # `setup` may register what the trainer has registered.
                setup.fn()

    def user_modules(self) -> list[ModuleType]:
        return importer.imported_modules()

    @functools.cached_property
    def known_to_collate(self) -> dict[int, object]:
        """The objects that `collate_fn` can reach, such as a marker for bad samples, by id."""
        assert self.loader
        roots = [self.loader.collate_fn, *(vars(module) for module in self.user_modules())]
        found = walk(roots, "", _parts_of, _MAX_KNOWN_DEPTH, _MAX_KNOWN_PARTS)
        return {id(part): part for _, part in found}

    def apply(self, step: object) -> None:
        vars(self).pop("known_to_collate", None)
        if isinstance(step, steps.Rank):
            environment.become(step)
            return
        threads_before = posix.thread_names()
        super().apply(step)
        if not isinstance(step, steps.Environment | steps.Import):
            self._threads |= {n for t, n in posix.thread_names().items() if t not in threads_before}

    def describe(self) -> Description:
        description = super().describe()
        description.threads = tuple(sorted(self._threads))
        if description.divides_batches and self.loader and self.loader.worker_init_fn is None:
            # Computing it in the template spares each epoch's new workers from doing so.
            _ = self.known_to_collate
        return description


def _parts_of(obj: object) -> Parts:
    parts = (*data_parts(obj, _MAX_KNOWN_PARTS), *code_parts(obj))
    return ((suffix, part) for suffix, part in parts if not suffix.startswith("['__"))


def refuse_breakpoint(*_: object, **__: object) -> NoReturn:
    raise RpcLoaderError(_NO_DEBUGGER)


def capture_failure(error: Exception) -> Failure:
    """Packs an exception for the trainer, with a note if running on a node is its likely cause."""
    if isinstance(error, bdb.BdbQuit):  # pdb.set_trace() raises this when it finds no input.
        error = RpcLoaderError(_NO_DEBUGGER).with_traceback(error.__traceback__)
    if note := importer.explain_missing_file(error):
        exceptions.add_note(error, note)
    names_cuda = any(isinstance(part, str) and "CUDA" in part for part in error.args)
    if names_cuda and torch_internals.is_forked_from_cuda():
        exceptions.add_note(error, _CUDA_IN_A_FORK)
    return exceptions.capture(error)
