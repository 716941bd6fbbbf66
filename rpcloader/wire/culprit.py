"""Finds which part of an object refuses to be pickled."""

import types
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

_MAX_DEPTH = 12
_MAX_ITEMS = 1000


def _parts(obj: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(obj, Mapping):
        yield from ((f"[{key!r}]", value) for key, value in islice(obj.items(), _MAX_ITEMS))
    elif isinstance(obj, tuple) and hasattr(obj, "_fields"):
        yield from ((f".{name}", value) for name, value in zip(obj._fields, obj, strict=True))
    elif isinstance(obj, list | tuple):
        yield from ((f"[{index}]", value) for index, value in enumerate(obj[:_MAX_ITEMS]))
    elif isinstance(obj, types.FunctionType):
        code = obj.__code__
        for name, cell in zip(code.co_freevars, obj.__closure__ or (), strict=True):
            if cell != types.CellType():
                yield f" -> variable {name}", cell.cell_contents
        for name in code.co_names:
            if name in obj.__globals__:
                yield f" -> global {name}", obj.__globals__[name]
    elif isinstance(obj, types.MethodType):
        yield ".__self__", obj.__self__
    elif not isinstance(obj, types.ModuleType):
        for name, value in getattr(obj, "__dict__", {}).items():
            if name not in ("__dict__", "__weakref__"):
                yield f".{name}", value
        if not isinstance(obj, type):
            for name in getattr(type(obj), "__slots__", ()):
                yield f".{name}", getattr(obj, name, None)
            yield ".__class__", type(obj)


def _fails(pack: Callable[[Any], object], obj: Any) -> bool:
    try:
        pack(obj)
    except Exception:
        return True
    return False


def name_culprit(obj: Any, name: str, pack: Callable[[Any], object]) -> str:
    """The path from `obj`, which `pack` refuses, to the innermost part that it refuses too."""
    seen = {id(obj)}
    for _ in range(_MAX_DEPTH):
        for suffix, part in _parts(obj):
            if id(part) not in seen and _fails(pack, part):
                seen.add(id(part))
                name, obj = name + suffix, part
                break
        else:
            break
    return f"{name.lstrip('.')} (a {type(obj).__name__})"
