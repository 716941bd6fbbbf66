"""Keeps users' pickles readable when our code moves. tests/stored has samples of them.

A pickle names a class or a function by its module, which would fix that module's name for ever. So
our pickles name only the functions of this module, which look the real names up in `_HOMES`. When
one of those moves, change its place in that table. When it is renamed, add it to `_RENAMED` too.

Pickles of format versions 1 and 2 do name our modules. Importing such a module that has gone gives
a stand-in, which looks each name up in the same table.
"""

import copyreg
import functools
import importlib
import importlib.abc
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

# The format version of pickled handles and loaders. A pickle without one has version 1.
PICKLE_VERSION = 3

# Each module, and those of its names that a stored pickle may hold.
_HOMES = {
    "cache.function": "Cached _call",
    "compute.on_trainer.stats": "Cost ModuleStats",
    "elastic.pools": "RayPool SlurmPool SshPool _rebuild_elastic",
    "net.addresses": "Address Local WorkerList",
    "net.messages": "Description GeneratorState InlinePayload",
    "net.pool_options": "PoolOptions",
    "payload.buffers.tensors": "Buffer rebuild_strided _rebuild_array _rebuild_sparse "
    "_rebuild_subclass _set_attributes",
    "payload.comparison.outline": "Outline",
    "payload.long_lists": "_unpack",
    "payload.mapped_files": "_map_file _view_of",
    "payload.pickling": "_class_for _code_from _restore_payload class_by_value",
    "payload.reducers": "_cached _ended_thread _raw_value _register_all _singledispatch "
    "_synchronized function_in restore_function sentinel_in",
    "payload.requests": "AbandonedPass CallMethod unchanged",
    "payload.shared_memory": "_array_from receive_copy",
    "payload.steps": "Apply Assign Construct Delete Environment Import ProcessSettings "
    "SeedConstructor Serve SetAside Setup Source TimeZone",
    "payload.variables": "NoValue SentVariable Variable VariablePath",
    "torch_compat.seeding": "global_generator",
    "trainer.client.building": "BuildSteps",
    "trainer.client.pool": "_rebuild",
    "trainer.epochs.stream_cursor": "BatchFeed StreamCursor StreamPlan StreamProgress",
    "trainer.remote_dataset.backend": "DatasetBackend",
    "trainer.remote_dataset.handle": "RemoteDataset RemoteIterableDataset",
    "trainer.remote_loader.loader": "RemoteDataLoader",
    "trainer.remote_loader.progress": "LoaderProgress",
    "trainer.remote_loader.stats": "LoaderStats",
    "trainer.step_storage": "Step",
    "usercode.capture.change_tracking": "SentGlobals ValueFingerprint",
    "usercode.library_settings.configuration": "GinReference",
    "usercode.loading.dataset_host": "dataset_set_aside",
    "usercode.restore.assign_globals": "shared_globals",
}
_HOME_OF = {name: f"rpcloader.{home}" for home, names in _HOMES.items() for name in names.split()}
_RENAMED = {
    "Cursor": "StreamCursor",
    "Place": "VariablePath",
    "Recipe": "BuildSteps",
    "Remote": "DatasetBackend",
    "Sent": "SentGlobals",
    "Shelve": "SetAside",
    "Stamp": "ValueFingerprint",
    "StoreDataset": "SetAside",
    "StreamPosition": "StreamCursor",
    "Surroundings": "ProcessSettings",
    "Timeline": "LoaderProgress",
    "_restore_packed": "_restore_payload",
    "from_shelf": "dataset_set_aside",
    "stored_dataset": "dataset_set_aside",
}
# The modules that earlier pickles name and that have gone, by their packages.
_GONE = {
    "compute": "stats",
    "payload": "stored_steps tensors variable_paths",
    "trainer": "cursor dataset loader options pool recipe remote stamps stats streams timeline",
    "trainer.epochs": "stream_position",
    "wire": "addresses codec messages randomness reducers requests tensors variables",
}
_OLD_PACKAGE = "rpcloader.wire"
_OLD_MODULES = {f"rpcloader.{at}.{name}" for at, names in _GONE.items() for name in names.split()}

Function = TypeVar("Function", bound=Callable[..., Any])
Class = TypeVar("Class", bound=type)


@functools.cache
def find(name: str) -> Any:
    """Returns the class or function that a pickle knows by this name."""
    present = _RENAMED.get(name, name)
    if present not in _HOME_OF:
        raise AttributeError(f"this release of rpcloader has no {name!r}. A later one may have it.")
    return getattr(importlib.import_module(_HOME_OF[present]), present)


def call(name: str, *arguments: Any) -> Any:
    return find(name)(*arguments)


def new(name: str, *arguments: Any) -> Any:
    """Makes an instance without calling `__init__`, as pickle does."""
    kind = find(name)
    return kind.__new__(kind, *arguments)


def is_listed(code: Any) -> bool:
    """Whether `find` knows this class or function."""
    name = getattr(code, "__qualname__", "")
    return name in _HOME_OF and code.__module__ == _HOME_OF[name]


def stable_name(kind: Class) -> Class:
    """Has any pickler write this class's instances through the names in `_HOMES`."""
    copyreg.pickle(kind, _reduce)
    return kind


def _reduce(obj: Any) -> Any:
    make, arguments, *state = obj.__reduce_ex__(2)
    if make.__name__ == "__newobj__" and is_listed(arguments[0]):
        return new, (arguments[0].__name__, *arguments[1:]), *state
    if is_listed(make):
        return call, (make.__name__, *arguments), *state
    return make, arguments, *state


class _OldModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An import hook that makes the stand-ins for modules that have gone."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in _OLD_MODULES and fullname != _OLD_PACKAGE:
            return None
        return ModuleSpec(fullname, self, is_package=fullname == _OLD_PACKAGE)

    def exec_module(self, module: ModuleType) -> None:
        serve_former_names(vars(module))


def serve_old_modules() -> None:
    sys.meta_path.append(_OldModules())


def serve_former_names(namespace: dict[str, Any]) -> None:
    """Lets earlier pickles find the names that have left the module with these globals."""
    namespace["__getattr__"] = find


def pickled_under(old_module: str) -> Callable[[Function], Function]:
    """Keeps the module name that a function has in the pickles of batches.

    A stream's checkpoint holds checksums of those pickles, so their bytes must never change.
    """

    def keep_name(function: Function) -> Function:
        # Interned, because pickle writes a string differently when it is the same object again.
        function.__module__ = sys.intern(old_module)
        return function

    return keep_name


def with_renamed_fields(**present_names: str) -> Callable[[Any, dict[str, Any]], None]:
    """Returns a `__setstate__` that also accepts the fields' earlier names."""

    def set_state(self: object, state: dict[str, Any]) -> None:
        vars(self).update({present_names.get(name, name): value for name, value in state.items()})

    return set_state


def check_pickle_version(state: dict[str, Any]) -> int:
    """Takes the version out of an object's pickled state, and refuses a later release's."""
    version: int = state.pop("_pickle_version", 1)
    if version > PICKLE_VERSION:
        raise ValueError(
            f"this object was pickled in format version {version}, and this release of rpcloader "
            f"reads up to {PICKLE_VERSION}. Upgrade rpcloader."
        )
    return version
