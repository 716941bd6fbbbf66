"""Imports the user's modules from the source that the trainer sent. Nothing touches the disk."""

import importlib.abc
import linecache
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from rpcloader.payload.steps import Source
from rpcloader.usercode.restore import assign_globals


class _ShippedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An import hook that comes first, so that shipped source wins over a node's files."""

    def __init__(self) -> None:
        self.sources: dict[str, Source] = {}
        self._imports_under_way = 0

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
        # With no modification time, tracebacks show these lines whatever the disk holds.
        lines = source.text.splitlines(keepends=True)
        linecache.cache[source.path] = (len(source.text), None, lines, source.path)
        self._imports_under_way += 1
        try:
            exec(compile(source.text, source.path, "exec", dont_inherit=True), vars(module))
        finally:
            self._imports_under_way -= 1
        if not self._imports_under_way:
            assign_globals.assign_pending()

    def get_source(self, fullname: str) -> str:
        return self.sources[fullname].text


_shipped = _ShippedModules()


def add_sources(modules: dict[str, Source]) -> None:
    for name, source in modules.items():
        if name in _shipped.sources and _shipped.sources[name] != source:
            sys.modules.pop(name, None)  # The trainer reloaded it.
            assign_globals.forget_module(name)
        _shipped.sources[name] = source
    if _shipped not in sys.meta_path:
        sys.meta_path.insert(0, _shipped)
