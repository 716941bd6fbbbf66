"""Walks from an object to its parts, to find things in a user's objects.

The walk runs none of the user's code, so it can neither raise nor change anything: types are asked
with `type()`, which no `__class__` can fake, and containers are read with their base's methods.
"""

import functools
import re
import types
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from rpcloader.introspection.bytecode import code_within

# Each part comes with the suffix that names it, such as ".size" or "[3]".
Parts = Iterator[tuple[str, Any]]

_CODE = type | types.ModuleType | types.FunctionType
_METHOD = types.MethodType | types.BuiltinMethodType
_MAX_BLAMED_DEPTH = 12
_MAX_BLAMED_ITEMS = 1000


def is_a(obj: object, kind: type | types.UnionType) -> bool:
    """Works like `isinstance`, but doesn't run the object's own `__class__`."""
    return issubclass(type(obj), kind)


def attributes_of(obj: object) -> dict[str, Any]:
    """Returns an instance's live `__dict__`, or an empty dict for a class, module or function."""
    if is_a(obj, _CODE):
        return {}
    for base in type(obj).__mro__:
        descriptor = vars(base).get("__dict__")
        if isinstance(descriptor, types.GetSetDescriptorType | types.MemberDescriptorType):
            found: dict[str, Any] = descriptor.__get__(obj)
            return found
    return {}


def optional_attribute(obj: object, name: str) -> Any:
    """Returns an attribute that torch never asks for, or None if the lookup fails in any way.

    This does run the object's `__getattr__`, since wrappers pass attributes on that way.
    """
    try:
        return getattr(obj, name)
    except Exception:  # A `__getattr__` that looks into a dict raises KeyError, for instance.
        return None


def is_stateful(obj: object) -> bool:
    return all(callable(optional_attribute(obj, n)) for n in ("state_dict", "load_state_dict"))


def data_parts(obj: Any, max_items: int) -> Parts:
    """Yields the first items of a container, and the attributes of an instance."""
    if type(obj) is type or type(obj) is types.FunctionType:  # These are the commonest by far.
        return
    if is_a(obj, dict):
        items = list(islice(dict.items(obj), max_items))
        yield from ((f"[{_shown(key)}]", value) for key, value in items)
    elif sequence := next((kind for kind in (list, tuple, deque) if is_a(obj, kind)), None):
        fields = getattr(type(obj), "_fields", ())
        for index, item in enumerate(list(islice(sequence.__iter__(obj), max_items))):
            yield (f".{fields[index]}" if index < len(fields) else f"[{index}]"), item
    yield from ((f".{name}", value) for name, value in list(attributes_of(obj).items()))
    yield from _slots(obj)


def _shown(key: object) -> str:
    return repr(key) if type(key) in (str, int, float, bool, bytes) else type(key).__name__


def _slots(obj: object) -> Parts:
    for base in type(obj).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(slot, types.MemberDescriptorType):
                try:
                    yield f".{name}", slot.__get__(obj)
                except AttributeError:
                    continue  # The slot has no value yet.


def enclosed(function: types.FunctionType) -> Iterator[tuple[int, object]]:
    for index, cell in enumerate(function.__closure__ or ()):
        try:
            yield index, cell.cell_contents
        except ValueError:
            continue  # The variable has no value yet.


def code_parts(obj: Any, with_globals: bool = True) -> Parts:
    """Yields what a function, method or class refers to, and an instance's class."""
    if is_a(obj, types.FunctionType):
        code = obj.__code__
        yield from ((f" -> variable {code.co_freevars[i]}", value) for i, value in enclosed(obj))
        yield ".__defaults__", obj.__defaults__
        yield ".__kwdefaults__", obj.__kwdefaults__
        names = [n for n in _names_in(code) if n in obj.__globals__] if with_globals else []
        yield from ((f" -> global {name}", obj.__globals__[name]) for name in names)
    elif is_a(obj, _METHOD):
        yield ".__self__", obj.__self__
        yield ".__func__", getattr(obj, "__func__", None)
    elif is_a(obj, type):
        yield from ((f".{name}", value) for name, value in list(vars(obj).items()))
        yield ".__bases__", obj.__bases__
    elif not is_a(obj, types.ModuleType):
        for kind, names_of_parts in _WRAPPERS.items():
            if is_a(obj, kind):
                yield from ((f".{n}", vars(kind)[n].__get__(obj)) for n in names_of_parts)
        yield ".__class__", type(obj)


_WRAPPERS: dict[type, tuple[str, ...]] = {
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
}


def _names_in(code: types.CodeType) -> Iterator[str]:
    # Attributes' names are among these. Leaving them out, or sorting, would change the paths by
    # which generators are found, and with them the seeds that checkpoints rely on.
    return (name for inner in code_within(code) for name in inner.co_names)


def walk(
    root: object, name: str, parts_of: Callable[[Any], Parts], max_depth: int, max_parts: int
) -> Parts:
    """Yields `root` and its parts with their paths, nearest first and each once."""
    # The objects are kept so that a temporary one's id can't come up again.
    pending, seen = deque([(name, root, 0)]), {id(root): root}
    while pending:
        path, part, depth = pending.popleft()
        yield path, part
        for suffix, inner in parts_of(part) if depth < max_depth else ():
            if id(inner) not in seen and len(seen) < max_parts:
                seen[id(inner)] = inner
                pending.append((path + suffix, inner, depth + 1))


def nearest_parts(dataset: object) -> Parts:
    """Yields enough parts to show how a dataset is made up, and only the first items of a list."""
    return walk(dataset, "dataset", functools.partial(data_parts, max_items=16), 8, 1000)


def find_unpicklable(obj: Any, name: str, pack: Callable[[Any], object]) -> str:
    """Returns the path to the innermost part of `obj` that `pack` refuses as it refuses `obj`."""
    seen, failure = {id(obj)}, _failure_of(pack, obj)
    for _ in range(_MAX_BLAMED_DEPTH):
        for suffix, part in (*data_parts(obj, _MAX_BLAMED_ITEMS), *code_parts(obj)):
            is_own = not suffix.endswith(("__dict__", "__weakref__"))
            if is_own and id(part) not in seen and _failure_of(pack, part) == failure:
                seen.add(id(part))
                name, obj = name + suffix, part
                break
        else:
            break
    return f"{name.lstrip('.')} (a {type(obj).__name__})"


def _failure_of(pack: Callable[[Any], object], obj: Any) -> str | None:
    try:
        pack(obj)
    except Exception as error:
        return re.sub(r"0x[0-9a-f]+", "", repr(error))  # Addresses differ from one try to the next.
    return None
