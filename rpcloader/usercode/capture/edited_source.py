"""Tells whether a module's file still holds the code that this process imported from it.

Python keeps neither a module's source nor its top-level code. What is left to compare with is the
bytecode file that the import wrote, and the functions and classes that it made.
"""

import ast
import importlib.util
import marshal
import os
import sys
import time
import types
import warnings
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from typing import Any

from rpcloader.introspection.bytecode import code_within, digest_of_code
from rpcloader.introspection.functions import innermost
from rpcloader.introspection.object_graph import is_a
from rpcloader.system.processes import start_of

_PYC_HEADER_BYTES = 16
# This margin allows for a file server whose clock is behind.
_CLOCK_MARGIN_S = 2.0
_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def _process_start() -> float:
    if not (ticks := start_of(os.getpid())):
        return 0.0  # Without /proc, every file is compared.
    uptime_s = time.clock_gettime(time.CLOCK_BOOTTIME)
    return time.time() - uptime_s + int(ticks) / os.sysconf("SC_CLK_TCK")


# The time is taken at import, since a fork starts later than the imports that it inherits.
_STARTED_AT = _process_start()


def was_edited(spec: ModuleSpec, tree: ast.Module, trusts_bytecode_file: bool) -> bool:
    """Whether a loaded module's code differs from `tree`, which is what its file holds now."""
    path = spec.origin
    # Other loaders, such as pytest's and type checkers', rewrite the code.
    if not path or type(spec.loader) is not SourceFileLoader:
        return False
    if os.stat(path).st_ctime < _STARTED_AT - _CLOCK_MARGIN_S:
        return False
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The import has reported these warnings.
            compiled = compile(tree, path, "exec", dont_inherit=True)
    except SyntaxError:
        return True  # The code that was imported did compile.
    imported = _bytecode_of(spec) if trusts_bytecode_file else None
    if imported and _digest(imported) != _digest(compiled):
        return True
    module = sys.modules[spec.name]
    in_file = set(map(_digest, code_within(compiled)))
    live = (code for code in _live_code(module, tree) if code.co_filename == path)
    return any(_digest(code) not in in_file for code in live) or (_lacks_a_method(module, tree))


def _digest(code: types.CodeType) -> bytes:
    return digest_of_code(code, may_have_moved=True)


def _bytecode_of(spec: ModuleSpec) -> types.CodeType | None:
    """Returns the code in the bytecode file, or None if the import may not have updated it."""
    path = spec.cached
    if not path or sys.dont_write_bytecode or not os.access(os.path.dirname(path), os.W_OK):
        return None
    try:
        contents = Path(path).read_bytes()
    except OSError:
        return None
    if not contents.startswith(importlib.util.MAGIC_NUMBER):
        return None
    code: types.CodeType = marshal.loads(contents[_PYC_HEADER_BYTES:])
    return code


def _live_code(module: types.ModuleType, tree: ast.Module) -> Iterator[types.CodeType]:
    """Yields the code under the names in the file, as a reload leaves removed ones behind."""
    defined = {node.name for node in ast.walk(tree) if isinstance(node, _DEFINITIONS)}
    for value in [value for name, value in vars(module).items() if name in defined]:
        for member in list(vars(value).values()) if is_a(value, type) else [value]:
            function: Any = innermost(member)
            if is_a(function, types.FunctionType):
                yield function.__code__


def _lacks_a_method(module: types.ModuleType, tree: ast.Module) -> bool:
    """Whether the file has gained a method, which can change a batch although no other code has."""
    classes = {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}
    for name, node in classes.items():
        kind: Any = vars(module).get(name)
        # A decorator or a metaclass may have moved the methods elsewhere.
        if type(kind) is type or type(kind).__module__ == "abc":
            is_this_class = (kind.__module__, kind.__qualname__) == (module.__name__, name)
            methods = (each.name for each in node.body if isinstance(each, ast.FunctionDef))
            public = {m for m in methods if m.endswith("__") or not m.startswith("__")}
            if is_this_class and not node.decorator_list and public - vars(kind).keys():
                return True
    return False
