"""Hooks a framework once the user's process has imported it, before or after rpcloader."""

import functools
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# A framework's module, and ours whose `install` takes it.
_HOOKS = {
    "accelerate": "rpcloader.integrations.accelerate",
    "timm.data": "rpcloader.integrations.timm",
}


@functools.cache
def hook_frameworks() -> None:
    """Called for each new loader or handle, so a process that has none is left untouched."""
    sys.meta_path.insert(0, _Finder())
    for name in _HOOKS:
        if module := sys.modules.get(name):
            _install(name, module)


def _install(name: str, module: ModuleType) -> None:
    import_module(_HOOKS[name]).install(module)


class _Finder:
    """Finds nothing itself. It has the frameworks' modules hooked as soon as they have run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _HOOKS:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec and spec.loader:
                hooking: Any = _HookingLoader(spec)
                spec.loader = hooking
                return spec
        return None


class _HookingLoader:
    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        _install(self._spec.name, module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
