"""What a module's source tells about its imports, without being run."""

import ast
import warnings
from collections.abc import Iterable, Iterator

from rpcloader.introspection.bytecode import absolute_name


def parse(text: str) -> ast.Module:
    """Returns an empty tree for a syntax error, which a node raises if it imports the module."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Importing the module reports these.
            return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def imports_in(nodes: Iterable[ast.AST], package: str) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = absolute_name(node.module or "", node.level, package)
            yield from (f"{base}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant):
            called = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
            if called in ("import_module", "__import__") and isinstance(node.args[0].value, str):
                yield node.args[0].value


def bindings_in(nodes: Iterable[ast.AST], package: str) -> Iterator[tuple[str, str, str]]:
    """Yields (local, module, name) for each `from module import name as local`, `*` included."""
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            module = absolute_name(node.module or "", node.level, package)
            yield from ((alias.asname or alias.name, module, alias.name) for alias in node.names)
