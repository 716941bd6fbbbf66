"""Imports the user's modules from the source that the trainer sent. Nothing touches the disk."""

import importlib.abc
import linecache
import os
import sys
from collections.abc import Sequence
from functools import partial
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import wrapt

from rpcloader.errors import DatasetMismatchError
from rpcloader.payload.steps import Source
from rpcloader.usercode.restore import assign_globals, library_state, numba_cache


class _ShippedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An import hook that comes first, so that shipped source wins over a node's files."""

    def __init__(self) -> None:
        self.sources: dict[str, Source] = {}
        self.imports_under_way = 0

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        source = self.sources.get(fullname)
        if source is None:
            return None
        spec = ModuleSpec(fullname, self, origin=source.path or None)
        spec.has_location = bool(source.path)
        spec.submodule_search_locations = source.search_path
        return spec

    def exec_module(self, module: ModuleType) -> None:
        source = self.sources[module.__name__]
        if source.was_edited:
            raise DatasetMismatchError(
                f"{source.path} has been edited since the trainer imported it, so a node would run "
                "other code than the trainer does. Restart the program, or reload the module."
            )
        # With no modification time, tracebacks show these lines whatever the disk holds.
        lines = source.text.splitlines(keepends=True)
        linecache.cache[source.path] = (len(source.text), None, lines, source.path)
        self.imports_under_way += 1
        try:
            with library_state.suspended():
                exec(compile(source.text, source.path, "exec", dont_inherit=True), vars(module))
        finally:
            self.imports_under_way -= 1
        if not self.imports_under_way:
            assign_globals.assign_pending()

    def get_source(self, fullname: str) -> str:
        return self.sources[fullname].text

    # pkgutil and importlib.resources find a package's data through these two methods.

    def get_data(self, path: str) -> bytes:
        return Path(path).read_bytes()

    def get_resource_reader(self, fullname: str) -> Any:
        return SourceFileLoader(fullname, self.sources[fullname].path).get_resource_reader(fullname)


_shipped = _ShippedModules()


def add_sources(modules: dict[str, Source]) -> None:
    for name, source in modules.items():
        if name in _shipped.sources and _shipped.sources[name] != source:
            sys.modules.pop(name, None)  # The trainer has reloaded the module.
            assign_globals.forget_module(name)
        _shipped.sources[name] = source
    if _shipped not in sys.meta_path:
        # The hook is registered first, because wrapt also puts its finder at the front.
        wrapt.register_post_import_hook(
            partial(numba_cache.add_locator, _sent_text_at), "numba.core.caching"
        )
        sys.meta_path.insert(0, _shipped)


def _sent_text_at(path: str) -> str | None:
    return next((each.text for each in _shipped.sources.values() if each.path == path), None)


def is_importing() -> bool:
    """Whether one of the user's modules is being imported."""
    return _shipped.imports_under_way > 0


def imported_modules() -> list[ModuleType]:
    """Returns the user's modules that have been imported, in the order of their names."""
    return [sys.modules[name] for name in sorted(_shipped.sources) if name in sys.modules]


def explain_missing_file(error: BaseException) -> str | None:
    """Returns a note if the missing file was expected beside a module that came as source."""
    if not isinstance(error, FileNotFoundError) or not isinstance(error.filename, str | Path):
        return None
    missing = Path(os.path.abspath(error.filename))
    paths = [Path(source.path) for source in _shipped.sources.values() if source.path]
    beside = [path for path in paths if missing.is_relative_to(path.parent)]
    if not beside:
        return None
    return (
        f"{max(beside, key=lambda path: len(path.parts))} was sent to the node as source, but "
        "data files are not sent. Put the file at the same path on every node, install the package "
        "there, or read the file in the trainer and pass its contents to the dataset."
    )
