"""What a module's source or a function's bytecode tells, without being run."""

import ast
import dis
import functools
import types
import warnings
from collections.abc import Iterator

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


def parse(text: str) -> ast.Module:
    """Empty if it doesn't parse. The node raises that, if it gets to import the module."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Importing it reports these, if that ever happens.
            return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def imports_in(tree: ast.Module, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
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


def derived_from_machine(body: list[ast.stmt], inherited: frozenset[str] = frozenset()) -> set[str]:
    """The names that these statements assign from the environment, the files or the hardware."""
    names: set[str] = set()
    for statement in body:
        if isinstance(statement, ast.ClassDef):
            inner = derived_from_machine(statement.body, inherited | names)
            names |= {f"{statement.name}.{name}" for name in inner}
        elif isinstance(statement, ast.FunctionDef):
            given = list[ast.expr | None](statement.args.defaults), statement.args.kw_defaults
            for attribute, defaults in zip(DEFAULTS, given, strict=True):
                if any(_reads(each, inherited | names) for each in defaults if each):
                    names.add(f"{statement.name}.{attribute}")
        elif not _is_main_guard(statement) and _reads(statement, inherited | names):
            names |= {
                node.id
                for node in ast.walk(statement)
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
            }
    return names


def _reads(tree: ast.AST, derived: frozenset[str]) -> bool:
    read = {getattr(node, "attr", None) or getattr(node, "id", None) for node in ast.walk(tree)}
    return bool(read & (_MACHINE_WORDS | derived))


def _is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)
