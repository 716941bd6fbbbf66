"""Finds the source of the user's own modules, which a node need not have."""

import ast
import functools
import importlib.util
import os
import pkgutil
import sys
import tokenize
import types
from collections.abc import Callable, Container, Iterable, Iterator
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from itertools import islice, repeat
from typing import Any, NamedTuple

from rpcloader.introspection import bytecode
from rpcloader.introspection.functions import SCRIPT_NAMES, innermost
from rpcloader.introspection.object_graph import is_a
from rpcloader.introspection.ownership import is_installed_path
from rpcloader.introspection.source import bindings_in, imports_in, parse
from rpcloader.payload.steps import Source
from rpcloader.payload.variables import VariablePath
from rpcloader.usercode.capture import edited_source, process_settings

# A node has loaded its own copies of these packages already, however the trainer's are installed.
_NEVER = {"rpcloader", "torch", "numpy", "zmq", "cloudpickle", "msgspec", *SCRIPT_NAMES}
_LEFT_OUT = _NEVER | sys.stdlib_module_names
# Packages up to this size go whole, in case they import their parts by computed names.
_WHOLE_PACKAGE_MODULES = 200
_AUTORELOAD = "IPython.extensions.autoreload"


class _Read(NamedTuple):
    source: Source
    imports: frozenset[str]
    # The imports that could be modules of the user's.
    candidates: frozenset[str]
    # The names that its `from ... import` statements bind, as `bindings_in` gives them.
    bindings: tuple[tuple[str, str, str], ...]
    words: frozenset[str]
    # A reload or a fresh import gives a module a new spec. None means that it was not imported yet.
    loaded_spec: ModuleSpec | None
    # The file's time, and the code of the module's functions if %autoreload is in use.
    modified_ns: int
    code: list[types.CodeType]


# Each file is read once, so that editing it during a run doesn't change what later nodes get.
_cache: dict[str, _Read] = {}
# Specs are kept by name and folders, because each search goes to a file system that may be slow.
_submodule_specs: dict[tuple[str, tuple[str, ...]], ModuleSpec] = {}


def _is_users(spec: ModuleSpec) -> bool:
    place = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
    is_source = place.endswith(".py") or (spec.origin is None and bool(place))
    return is_source and not is_installed_path(place)


def _loaded_spec(name: str) -> ModuleSpec | None:
    module = sys.modules.get(name)
    if not is_a(module, types.ModuleType):  # cffi lists objects that only claim to be one.
        return None
    # getattr would make a lazy module load itself.
    spec = object.__getattribute__(module, "__dict__").get("__spec__")
    return spec if isinstance(spec, ModuleSpec) and spec.name == name else None


class _Specs(dict[str, ModuleSpec | None]):
    """Finds each spec once, without importing. It goes stale as files and `sys.path` change."""

    def __missing__(self, name: str) -> ModuleSpec | None:
        self[name] = _loaded_spec(name) or _search_for(name, self)
        return self[name]


def _search_for(name: str, specs: _Specs) -> ModuleSpec | None:
    parent_name = name.rpartition(".")[0]
    if not parent_name:
        return None if name in sys.modules else importlib.util.find_spec(name)
    parent = specs[parent_name]
    if parent is None or not parent.submodule_search_locations:
        return None
    place = name.rpartition(".")[2], tuple(parent.submodule_search_locations)
    # The search uses the last name alone, as a namespace package would look for its parent in
    # sys.modules.
    spec = _submodule_specs.get(place) or PathFinder.find_spec(place[0], list(place[1]))
    if spec and spec.origin:
        _submodule_specs[place] = spec
    return spec


def _submodules(name: str, folders: list[str]) -> Iterator[str]:
    for found in pkgutil.iter_modules(folders):
        yield f"{name}.{found.name}"
        if found.ispkg:
            inside = [os.path.join(folder, found.name) for folder in folders]
            yield from _submodules(f"{name}.{found.name}", inside)


def _read(name: str, spec: ModuleSpec) -> _Read | None:
    path, cached = spec.origin or "", _cache.get(name)
    if cached and cached.source.path == path and not is_outdated(name):
        if cached.loaded_spec or not (loaded := _loaded_spec(name)):
            return cached
        # The module has been imported since it was read, and may have been edited in between.
        if _modified_ns(path) == cached.modified_ns:
            _cache[name] = cached._replace(loaded_spec=loaded, code=_live_code(name))
            return cached
    locations = spec.submodule_search_locations
    folders = None if locations is None else list(locations)
    text, modified_ns = "", _modified_ns(path)
    if path:
        try:
            with tokenize.open(path) as file:
                text = file.read()
        except (OSError, SyntaxError, UnicodeDecodeError):
            return None  # A node that needs the module and lacks it raises an error that names it.
    tree, loaded = parse(text), _loaded_spec(name)
    # %autoreload may patch a module's functions, and leave its bytecode file as it was.
    was_edited = bool(
        loaded and edited_source.was_edited(loaded, tree, _AUTORELOAD not in sys.modules)
    )
    source = Source(path, text, folders, was_edited)
    nodes = list(ast.walk(tree))
    imports = set(imports_in(nodes, _package_of(name, source)))
    if folders and path and "." not in name:
        parts = list(islice(_submodules(name, folders), _WHOLE_PACKAGE_MODULES + 1))
        imports.update(parts if len(parts) <= _WHOLE_PACKAGE_MODULES else ())
    constants = (node.value for node in nodes if isinstance(node, ast.Constant))
    read = _Read(
        source,
        frozenset(imports),
        frozenset(each for each in imports if each.partition(".")[0] not in _LEFT_OUT),
        tuple(bindings_in(nodes, _package_of(name, source))),
        process_settings.words_among(constants),
        loaded,
        modified_ns,
        _live_code(name),
    )
    # Another thread may have read the file meanwhile. That thread would take a second copy for a
    # reload.
    if _cache.get(name) is cached:
        _cache[name] = read
    return _cache[name]


def _modified_ns(path: str) -> int:
    return os.stat(path).st_mtime_ns if os.path.exists(path) else 0


def _live_code(name: str) -> list[types.CodeType]:
    if _AUTORELOAD not in sys.modules or not _loaded_spec(name):
        return []
    members = list(vars(sys.modules[name]).values())
    classes = [each for each in members if is_a(each, type) and each.__module__ == name]
    members += [member for kind in classes for member in vars(kind).values()]
    functions: Iterator[Any] = map(innermost, members)
    return [each.__code__ for each in functions if is_a(each, types.FunctionType)]


def words_in(modules: Iterable[str]) -> frozenset[str]:
    """Returns the words in the modules' source that could name an environment variable."""
    return frozenset().union(*(_cache[name].words for name in modules))


def has_source(module: str) -> bool:
    return module in _cache


def loaded_modules() -> list[str]:
    """Returns the names of the user's own modules that are loaded, apart from the script."""
    return _survey(tuple(sys.modules))[0]


@functools.lru_cache(maxsize=1)
def _survey(loaded: tuple[str, ...]) -> tuple[list[str], set[str]]:
    """Returns the user's modules, and the packages whose compiled parts can't go as source."""
    users, compiled = [], set()
    for name in loaded:
        package = name.partition(".")[0]
        if package not in _NEVER and (spec := _loaded_spec(name)):
            if isinstance(spec.loader, ExtensionFileLoader):
                compiled.add(package)
            elif _is_users(spec):
                users.append(name)
    return users, compiled


def imported_names(module: str) -> Iterator[tuple[str, str]]:
    """Yields the origin and the name for each of the module's `from ... import` statements."""
    return (
        name.rpartition(".")[::2] for name in (_cache[module].imports if module in _cache else ())
    )


def names_of(where: VariablePath) -> set[str]:
    """Returns a variable's dotted name, and its names in the modules that it was imported from."""
    found, pending = {str(where)}, [(where.owner, where.path)] if where.kind == "module" else []
    while pending:
        module, path = pending.pop()
        for local, origin, name in _cache[module].bindings if module in _cache else ():
            original = path if name == "*" else name
            if local in (path, "*") and f"{origin}.{original}" not in found:
                found.add(f"{origin}.{original}")
                pending.append((origin, original))
    return found


def is_outdated(name: str) -> bool:
    """Whether the trainer has reloaded the module since its source was read."""
    cached, spec = _cache.get(name), _loaded_spec(name)
    if not (cached and spec and cached.loaded_spec):
        return False
    # %autoreload may patch the functions of an edited file in place, and keep its spec.
    return cached.loaded_spec is not spec or (
        _AUTORELOAD in sys.modules
        and _modified_ns(cached.source.path) != cached.modified_ns
        and _live_code(name) != cached.code
    )


def was_reloaded(shipped: dict[str, Source]) -> bool:
    return any(
        is_outdated(name) or (name in _cache and _cache[name].source is not source)
        for name, source in shipped.items()
    )


def reload_check(shipped: dict[str, Source]) -> Callable[[], bool]:
    """Returns a form of `was_reloaded` that is fast enough to run for each remote call."""
    names = list(shipped)
    modules = list(map(sys.modules.get, names))
    namespaces = [vars(sys.modules[name]) for name in names if _loaded_spec(name)]
    specs = [id(namespace["__spec__"]) for namespace in namespaces]

    def check() -> bool:
        is_untouched = (
            _AUTORELOAD not in sys.modules
            and list(map(sys.modules.get, names)) == modules
            and list(map(id, map(dict.get, namespaces, repeat("__spec__")))) == specs
        )
        return not is_untouched and was_reloaded(shipped)

    return check


def _named_modules(names: Iterable[str], specs: _Specs) -> Iterator[str]:
    for name in names:
        spec = specs[name]
        if spec is None or not (spec.origin or ".py").endswith(".py"):
            raise ValueError(f"ship names {name!r}, but no such Python source can be imported here")
        yield name
        yield from _submodules(name, list(spec.submodule_search_locations or ()))


def imported_with(names: Iterable[str], shipped: dict[str, Source]) -> set[str]:
    """Returns the shipped modules that importing `names` brings in, going by their source."""
    found: set[str] = set()
    wanted = list(names)
    while wanted:
        name = wanted.pop()
        if name not in found:
            found.add(name)
            wanted.append(name.rpartition(".")[0])
            wanted += _imports_in(name, shipped[name]) if name in shipped else ()
    return found & shipped.keys()


def _package_of(name: str, source: Source) -> str:
    """Returns the package that the module's relative imports start from."""
    return name.rpartition(".")[0] if source.search_path is None else name


def _imports_in(name: str, source: Source) -> frozenset[str]:
    return _parse_imports(source.text, _package_of(name, source))


@functools.lru_cache(maxsize=1024)
def _parse_imports(text: str, package: str) -> frozenset[str]:
    return frozenset(imports_in(ast.walk(parse(text)), package))


def collect(
    functions: Iterable[types.FunctionType], named: Iterable[str], but: Container[str] = ()
) -> dict[str, Source]:
    """Finds the user's modules that are loaded, or that they or `functions` could import later.

    `but` is what an earlier call has just found, which is neither searched again nor returned.
    """
    specs = _Specs()
    forced = set(_named_modules(named, specs))
    users, compiled = _survey(tuple(sys.modules))
    wanted = [*forced, *users]
    for function in functions:
        wanted += bytecode.imports_of(function)
    left_out = _LEFT_OUT | compiled
    found: dict[str, Source] = {}
    seen: set[str] = set()
    while wanted:
        name = wanted.pop()
        if name in seen or name in but or not all(name.split(".")):
            continue
        seen.add(name)
        parent = name.rpartition(".")[0]
        if name in forced:
            forced.add(parent)
            seen.discard(parent)
        elif name.partition(".")[0] in left_out:
            continue
        wanted.append(parent)
        spec = specs[name]
        if spec and (name in forced or _is_users(spec)) and (read := _read(name, spec)):
            found[name] = read.source
            wanted += read.candidates - seen
    return found
