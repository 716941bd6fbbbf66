"""Finds the source of the user's own modules, which a node need not have."""

import functools
import importlib.util
import os
import pkgutil
import site
import sys
import sysconfig
import tokenize
import types
import warnings
from collections.abc import Iterable, Iterator
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder, SourceFileLoader
from itertools import islice
from typing import NamedTuple

from rpcloader.errors import warn_user
from rpcloader.payload.steps import Source
from rpcloader.payload.variable_paths import SCRIPT_NAMES
from rpcloader.usercode.capture import static_analysis

# A node has its own copy of these loaded already, however the trainer's is installed.
_NEVER = {"rpcloader", "torch", "numpy", "zmq", "cloudpickle", "msgspec", *SCRIPT_NAMES}
# Packages up to this size go whole, in case they import their parts by computed names.
_WHOLE_PACKAGE_MODULES = 200


class _Read(NamedTuple):
    source: Source
    imports: frozenset[str]
    from_machine: set[str]
    # A reload or a fresh import gives a module a new spec. None: it was not imported yet.
    loaded_spec: ModuleSpec | None


# Read once, so that editing a file during a run doesn't change what later nodes get.
_cache: dict[str, _Read] = {}


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = [paths[name] for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages()]
    return tuple(os.path.join(form, "") for f in folders for form in (f, os.path.realpath(f)))


def _is_users(spec: ModuleSpec) -> bool:
    place = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
    return (
        (place.endswith(".py") or (spec.origin is None and bool(place)))
        and not place.startswith(_installed_folders())
        and f"{os.sep}site-packages{os.sep}" not in place
        and f"{os.sep}dist-packages{os.sep}" not in place
    )


def _loaded_spec(name: str) -> ModuleSpec | None:
    module = sys.modules.get(name)
    if not isinstance(module, types.ModuleType):
        return None
    # Not getattr, which would wake a lazy module.
    spec = object.__getattribute__(module, "__dict__").get("__spec__")
    return spec if isinstance(spec, ModuleSpec) and spec.name == name else None


def _find_spec(name: str) -> ModuleSpec | None:
    """Imports nothing."""
    if spec := _loaded_spec(name):
        return spec
    parent_name = name.rpartition(".")[0]
    if not parent_name:
        return None if name in sys.modules else importlib.util.find_spec(name)
    parent = _find_spec(parent_name)
    if parent is None or not parent.submodule_search_locations:
        return None
    # Under its last name alone, as a namespace package would look for its parent in sys.modules.
    return PathFinder.find_spec(name.rpartition(".")[2], list(parent.submodule_search_locations))


def _submodules(name: str, folders: list[str]) -> Iterator[str]:
    for found in pkgutil.iter_modules(folders):
        yield f"{name}.{found.name}"
        if found.ispkg:
            inside = [os.path.join(folder, found.name) for folder in folders]
            yield from _submodules(f"{name}.{found.name}", inside)


def _read(name: str, spec: ModuleSpec) -> _Read | None:
    path, cached = spec.origin or "", _cache.get(name)
    if cached and cached.source.path == path and not is_outdated(name):
        _cache[name] = cached._replace(loaded_spec=_loaded_spec(name))
        return cached
    locations = spec.submodule_search_locations
    folders = None if locations is None else list(locations)
    text = ""
    if path:
        try:
            with tokenize.open(path) as file:
                text = file.read()
        except (OSError, SyntaxError, UnicodeDecodeError):
            return None  # If the node needs it and lacks it, that error names it.
    tree = static_analysis.parse(text)
    imports = set(
        static_analysis.imports_in(tree, name.rpartition(".")[0] if folders is None else name)
    )
    if folders and path and "." not in name:
        parts = list(islice(_submodules(name, folders), _WHOLE_PACKAGE_MODULES + 1))
        imports.update(parts if len(parts) <= _WHOLE_PACKAGE_MODULES else ())
    source, from_machine = (
        Source(path, text, folders),
        static_analysis.derived_from_machine(tree.body),
    )
    read = _cache[name] = _Read(source, frozenset(imports), from_machine, _loaded_spec(name))
    return read


def has_source(module: str) -> bool:
    return module in _cache


def loaded_modules() -> list[str]:
    """The user's own, apart from the script."""
    return _users_among(tuple(sys.modules))


@functools.lru_cache(maxsize=1)
def _users_among(loaded: tuple[str, ...]) -> list[str]:
    return [
        name
        for name in loaded
        if name.partition(".")[0] not in _NEVER and (spec := _loaded_spec(name)) and _is_users(spec)
    ]


def imported_names(module: str) -> Iterator[tuple[str, str]]:
    """The module and the name in each of its `from ... import` statements."""
    return (
        name.rpartition(".")[::2] for name in (_cache[module].imports if module in _cache else ())
    )


def machine_specific(module: str, path: str) -> bool:
    """Whether the variable is derived from the machine, there or where it was imported from."""
    origins = [origin for origin, name in imported_names(module) if name == path]
    return any(path in _cache[each].from_machine for each in (module, *origins) if each in _cache)


@functools.lru_cache(maxsize=256)
def _compiled(text: str, path: str) -> frozenset[types.CodeType]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The import has reported them.
        module = compile(static_analysis.parse(text), path, "exec", dont_inherit=True)
    return frozenset(static_analysis.code_within(module))


def check_unedited(module: str, function: types.FunctionType) -> None:
    """Warns if the source that goes to the nodes is not what this process made `function` from."""
    source, spec, code = _cache[module].source, _loaded_spec(module), function.__code__
    # Other loaders, such as pytest's and type checkers', rewrite the code.
    is_plain = spec and type(spec.loader) is SourceFileLoader and code.co_filename == source.path
    if is_plain and code not in _compiled(source.text, source.path):
        warn_user(
            f"{source.path} has been edited since it was imported. The nodes run the new code, "
            "and this process the old. Restart it, or reload the module."
        )


def is_outdated(name: str) -> bool:
    """Whether the trainer has imported the module anew since its source was read."""
    cached, spec = _cache.get(name), _loaded_spec(name)
    return bool(cached and spec and cached.loaded_spec and cached.loaded_spec is not spec)


def was_reloaded(shipped: dict[str, Source]) -> bool:
    return any(
        is_outdated(name) or (name in _cache and _cache[name].source is not source)
        for name, source in shipped.items()
    )


def _named_modules(names: Iterable[str]) -> Iterator[str]:
    for name in names:
        spec = _find_spec(name)
        if spec is None or not (spec.origin or ".py").endswith(".py"):
            raise ValueError(f"ship names {name!r}, but no such Python source can be imported here")
        yield name
        yield from _submodules(name, list(spec.submodule_search_locations or ()))


def collect(functions: Iterable[types.FunctionType], named: Iterable[str]) -> dict[str, Source]:
    """The user's modules that are loaded, or that they or `functions` could import later."""
    forced = set(_named_modules(named))
    wanted, compiled = list(forced), set()
    for name in list(sys.modules):
        if spec := _loaded_spec(name):
            if isinstance(spec.loader, ExtensionFileLoader):
                compiled.add(name.partition(".")[0])  # Source alone won't do: it must be installed.
            elif _is_users(spec):
                wanted.append(name)
    for function in functions:
        wanted += static_analysis.imports_of(function)
    left_out = _NEVER | compiled | sys.stdlib_module_names
    found: dict[str, Source] = {}
    seen = set()
    while wanted:
        name = wanted.pop()
        if name in seen or not all(name.split(".")):
            continue
        seen.add(name)
        parent = name.rpartition(".")[0]
        if name in forced:
            forced.add(parent)
            seen.discard(parent)
        elif name.partition(".")[0] in left_out:
            continue
        wanted.append(parent)
        spec = _find_spec(name)
        if spec and (name in forced or _is_users(spec)) and (read := _read(name, spec)):
            found[name] = read.source
            wanted += read.imports
    return found
