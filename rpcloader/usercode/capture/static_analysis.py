"""What a module's source or a function's bytecode tells, without being run."""

import ast
import dis
import functools
import re
import types
import warnings
from collections.abc import Iterable, Iterator

from rpcloader.payload.object_graph import enclosed
from rpcloader.payload.variable_paths import DEFAULTS

# What a value may be derived from that is not the same on another machine.
_MACHINE_WORDS = frozenset(
    [
        *("environ", "getenv", "expanduser", "expandvars", "home", "gettempdir", "mkdtemp"),
        *("glob", "iglob", "rglob", "listdir", "scandir", "iterdir", "walk", "exists", "isdir"),
        *("is_dir", "which", "gethostname", "getfqdn", "uname", "platform", "getpid", "cpu_count"),
        *("sched_getaffinity", "is_available", "device_count"),
    ]
)


_VARIABLE_NAME = re.compile(r"(?:\A(?=\w+\Z)|\$\{?)(\w+)")

# The keys or attribute names that lead from a variable to a part of its value.
Field = tuple[object, ...]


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


def derived_from_machine(
    body: list[ast.stmt], inherited: frozenset[str] = frozenset()
) -> dict[str, tuple[Field, ...]]:
    """The names that these statements assign from the environment, the files or the hardware.

    Each comes with the fields of its value that are derived so. The empty field is all of it.
    """
    names: dict[str, tuple[Field, ...]] = {}
    for statement in body:
        derived = inherited.union(names)
        if isinstance(statement, ast.ClassDef):
            inner = derived_from_machine(statement.body, derived)
            names |= {f"{statement.name}.{name}": fields for name, fields in inner.items()}
        elif isinstance(statement, ast.FunctionDef):
            given = list[ast.expr | None](statement.args.defaults), statement.args.kw_defaults
            for attribute, defaults in zip(DEFAULTS, given, strict=True):
                if any(_reads(each, derived) for each in defaults if each):
                    names[f"{statement.name}.{attribute}"] = ((),)
        elif not _is_main_guard(statement) and _reads(statement, derived):
            value = statement.value if isinstance(statement, ast.Assign | ast.AnnAssign) else None
            fields = tuple(_fields_that_read(value, derived)) if value else ()
            for node in ast.walk(statement):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    names[node.id] = fields or ((),)
    return names


def _fields_that_read(value: ast.expr, derived: frozenset[str]) -> Iterator[Field]:
    """Goes down through dicts with literal keys, and calls with keywords alone."""
    parts: dict[object, ast.expr] | None = None
    if isinstance(value, ast.Dict) and all(isinstance(key, ast.Constant) for key in value.keys):
        parts = dict(
            zip(map(ast.literal_eval, filter(None, value.keys)), value.values, strict=True)
        )
    elif isinstance(value, ast.Call) and not value.args and not _reads(value.func, derived):
        parts = {keyword.arg: keyword.value for keyword in value.keywords}
    if parts is None or None in parts:
        yield ()
        return
    for key, part in parts.items():
        if _reads(part, derived):
            yield from ((key, *rest) for rest in _fields_that_read(part, derived))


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


def _reads(tree: ast.AST, derived: frozenset[str]) -> bool:
    read = {getattr(node, "attr", None) or getattr(node, "id", None) for node in ast.walk(tree)}
    return bool(read & (_MACHINE_WORDS | derived))


def _is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)


def without_positions(code: types.CodeType) -> object:
    """Equal for two compilations of one function, wherever in a file each stood."""
    constants = (
        without_positions(each) if isinstance(each, types.CodeType) else repr(each)
        for each in code.co_consts
    )
    return code.co_name, code.co_code, code.co_names, tuple(constants)
