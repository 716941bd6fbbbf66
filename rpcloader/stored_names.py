"""Keeps users' pickles readable when our code moves.

A pickled handle or loader names our classes and functions by module, and so do the pickles inside
it. Each name that a release has stored is listed here with its present home, and importing the old
module gives a stand-in that holds just those names. tests/stored has samples.
"""

import importlib
import importlib.abc
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

# Of pickled handles and loaders. One without a version is of version 1.
PICKLE_VERSION = 3

# The old module, then each present module and the names that it took over, as `old` or `old:new`.
_MOVED: dict[str, dict[str, str]] = {
    "rpcloader.wire": {},
    "rpcloader.wire.addresses": {"net.addresses": "Address Local WorkerList"},
    "rpcloader.wire.codec": {"payload.pickling": "_class_for _restore_packed:_restore_payload"},
    # Not in pickles, but in the copies of launch/ssh-pool that users have made.
    "rpcloader.wire.keys": {"net.keys": "key_path load_key"},
    "rpcloader.wire.messages": {"net.messages": "Description"},
    "rpcloader.wire.randomness": {"torch_compat.seeding": "global_generator"},
    "rpcloader.wire.reducers": {
        "payload.reducers": "_cached function_in restore_function sentinel_in",
        "payload.mapped_files": "_map_file",
    },
    "rpcloader.wire.requests": {
        "payload.requests": "CallMethod unchanged",
        "payload.steps": "Apply Assign Construct Delete Environment Serve Source "
        "Shelve:StoreDataset Surroundings:ProcessSettings from_shelf:stored_dataset",
    },
    "rpcloader.wire.tensors": {
        "payload.buffers.tensors": "Buffer rebuild_strided _rebuild_array _rebuild_sparse "
        "_rebuild_subclass _set_attributes"
    },
    "rpcloader.wire.variables": {
        "payload.variable_paths": "NoValue Place:VariablePath Variable shared_globals"
    },
    "rpcloader.trainer.cursor": {"trainer.epochs.stream_cursor": "Cursor:StreamCursor"},
    "rpcloader.trainer.dataset": {
        "trainer.remote_dataset.handle": "RemoteDataset RemoteIterableDataset"
    },
    "rpcloader.trainer.loader": {"trainer.remote_loader.loader": "RemoteDataLoader"},
    "rpcloader.trainer.options": {"net.pool_options": "PoolOptions"},
    "rpcloader.trainer.pool": {"trainer.client.pool": "WorkerPool _rebuild"},
    "rpcloader.trainer.recipe": {"trainer.client.building": "Recipe:BuildSteps"},
    "rpcloader.trainer.remote": {"trainer.remote_dataset.backend": "Remote:DatasetBackend"},
    "rpcloader.trainer.stamps": {
        "usercode.capture.change_tracking": "Sent:SentGlobals Stamp:ValueFingerprint"
    },
    "rpcloader.trainer.stats": {"trainer.remote_loader.stats": "LoaderStats"},
    "rpcloader.trainer.streams": {"trainer.epochs.stream_cursor": "StreamPlan StreamProgress"},
    "rpcloader.trainer.timeline": {"trainer.remote_loader.progress": "Timeline:LoaderProgress"},
    "rpcloader.payload.tensors": {"payload.buffers.tensors": "Buffer"},
    "rpcloader.trainer.epochs.stream_position": {
        "trainer.epochs.stream_cursor": "StreamPlan StreamPosition:StreamCursor StreamProgress"
    },
    "rpcloader.compute.module": {"compute.on_trainer.module": "RemoteModule"},
    "rpcloader.compute.stats": {"compute.on_trainer.stats": "Cost ModuleStats"},
}
_OLD_MODULE_NAMES = {name: name for name in _MOVED}

Function = TypeVar("Function", bound=Callable[..., Any])


class _OldModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An import hook that makes the stand-ins."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in _MOVED:
            return None
        return ModuleSpec(fullname, self, is_package=not _MOVED[fullname])

    def exec_module(self, module: ModuleType) -> None:
        for home, names in _MOVED[module.__name__].items():
            present = importlib.import_module(f"rpcloader.{home}")
            for old, _, new in (name.partition(":") for name in names.split()):
                setattr(module, old, getattr(present, new or old))


def serve_old_modules() -> None:
    sys.meta_path.append(_OldModules())


def pickled_under(old_module: str) -> Callable[[Function], Function]:
    """For a function that batches' pickles name. Stream checkpoints hold checksums of those."""

    def keep_name(function: Function) -> Function:
        # One string object for each module, because pickle writes a repeated one differently.
        function.__module__ = _OLD_MODULE_NAMES[old_module]
        return function

    return keep_name


def with_renamed_fields(**present_names: str) -> Callable[[Any, dict[str, Any]], None]:
    """A `__setstate__` that also takes the fields' earlier names."""

    def set_state(self: object, state: dict[str, Any]) -> None:
        vars(self).update({present_names.get(name, name): value for name, value in state.items()})

    return set_state


def check_pickle_version(state: dict[str, Any]) -> int:
    """Takes the version out of an object's pickled state."""
    version: int = state.pop("_pickle_version", 1)
    if version > PICKLE_VERSION:
        raise ValueError(
            f"this object was pickled in format version {version}, and this release of rpcloader "
            f"reads up to {PICKLE_VERSION}. Upgrade rpcloader."
        )
    return version
