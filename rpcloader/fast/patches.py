"""Tells a library's own functions from those that a user has put in their place."""

import functools
import sys
from typing import Any

_LIBRARIES = {"torch", "torchvision", "torchcodec", "timm", "PIL", "numpy"}
_LIBRARIES |= sys.stdlib_module_names - {"__main__", "unittest"}

# For each class or module, its members when it was last examined, and the verdict on them.
_verdicts: dict[object, tuple[dict[str, Any], bool]] = {}


def is_librarys(module: object) -> bool:
    """Whether the module of this name belongs to Python or to a library that has a fast path."""
    return str(module).partition(".")[0] in _LIBRARIES


def is_unpatched(owner: object) -> bool:
    """Whether a class or a module holds no user's function. It is cheap to ask for each sample."""
    known = _verdicts.get(owner)
    if known is None or known[0] != vars(owner):
        members = dict(vars(owner))
        known = _verdicts[owner] = members, not any(map(_is_patch, members.values()))
    return known[1]


def _is_patch(member: Any) -> bool:
    if isinstance(member, staticmethod | classmethod):
        member = member.__func__
    if isinstance(member, functools.partial | functools.partialmethod):
        return True
    # `functools.wraps` copies a function's `__module__`, but not its globals.
    home = getattr(member, "__globals__", {}).get("__name__", "builtins")
    is_trusted = is_librarys(home) or str(home).startswith("rpcloader.fast.")
    return callable(member) and not (is_trusted and is_librarys(type(member).__module__))
