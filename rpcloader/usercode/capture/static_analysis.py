"""What a module's source or a function's bytecode tells, without being run."""

import ast
import dis
import functools
import re
import types
import warnings
from collections.abc import Iterable, Iterator

from rpcloader.payload.object_graph import enclosed

_VARIABLE_NAME = re.compile(r"(?:\A(?=\w+\Z)|\$\{?)(\w+)")


def parse(text: str) -> ast.Module:
    """Empty if it doesn't parse. The node raises that, if it gets to import the module."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Importing it reports these, if that ever happens.
            return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def imports_in(nodes: Iterable[ast.AST], package: str) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = _absolute(node.module or "", node.level, package)
            yield from (f"{base}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant):
            called = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
            if called in ("import_module", "__import__") and isinstance(node.args[0].value, str):
                yield node.args[0].value


def bindings_in(nodes: Iterable[ast.AST], package: str) -> Iterator[tuple[str, str, str]]:
    """For each `from module import name as local`: local, module and name. A name may be `*`."""
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            module = _absolute(node.module or "", node.level, package)
            yield from ((alias.asname or alias.name, module, alias.name) for alias in node.names)


def _absolute(name: str, level: int, package: str) -> str:
    if not level:
        return name
    base = package.rsplit(".", level - 1)[0]
    return f"{base}.{name}" if name else base


def code_within(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_within(constant)


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str], frozenset[str]]:
    """The globals that it uses, all that could name an attribute, and what it imports."""
    used, attributes, imported, module = set(), set(), set(), ""
    for inner in code_within(code):
        attributes |= {*inner.co_names, *(c for c in inner.co_consts if isinstance(c, str))}
        for instruction in dis.get_instructions(inner):
            if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME"):
                used.add(instruction.argval)
            elif instruction.opname == "IMPORT_NAME":
                imported.add(module := instruction.argval)
            elif instruction.opname == "IMPORT_FROM":
                imported.add(f"{module}.{instruction.argval}".lstrip("."))
    return frozenset(used), frozenset(attributes), frozenset(imported)


def imports_of(function: types.FunctionType) -> Iterator[str]:
    """Under all the names that they could have, as bytecode hides whether they are relative."""
    for name in names_in(function.__code__)[2]:
        yield name
        package = function.__globals__.get("__package__") or ""
        while package:
            yield f"{package}.{name}".rstrip(".")
            package = package.rpartition(".")[0]


def words_among(constants: Iterable[object]) -> frozenset[str]:
    """What could name an environment variable: a whole string, or a $NAME inside one."""
    texts = (constant for constant in constants if type(constant) is str)
    return frozenset(word for text in texts for word in _VARIABLE_NAME.findall(text))


def words_of(function: types.FunctionType) -> frozenset[str]:
    """In its code, its default arguments, and the globals and enclosed variables that it uses."""
    code = function.__code__
    values = [
        *(constant for inner in code_within(code) for constant in inner.co_consts),
        *(function.__globals__.get(name) for name in names_in(code)[0]),
        *(value for _, value in enclosed(function)),
        function.__defaults__,
        *(function.__kwdefaults__ or {}).values(),
    ]
    in_tuples = (item for value in values if type(value) is tuple for item in value[:256])
    return words_among([*values, *in_tuples])


def _constant(value: object) -> object:
    """Equal sets can be in different orders, and 1 equals 1.0."""
    return frozenset(map(repr, value)) if isinstance(value, frozenset) else repr(value)


def without_positions(code: types.CodeType) -> object:
    """Equal for two compilations of one function, wherever in a file each stood."""
    constants = (
        without_positions(each) if isinstance(each, types.CodeType) else _constant(each)
        for each in code.co_consts
    )
    if "__firstlineno__" in code.co_names:
        # From Python 3.13 on, a class's body holds its own line's number, as a constant or inline.
        return code.co_name, code.co_names, tuple(c for c in constants if type(c) is tuple)
    return code.co_name, code.co_code, code.co_names, tuple(constants)
