"""What compiled code tells without being run: the names that it uses, and a digest of it."""

import dis
import functools
import hashlib
import types
from collections.abc import Iterator
from typing import NamedTuple

_CO_NESTED = 0x10


class ImportStatement(NamedTuple):
    # The number of dots in front of a relative import's module.
    level: int
    module: str
    # What a `from ... import` takes from the module. It is empty for a plain `import`.
    names: tuple[str, ...]


class CodeNames(NamedTuple):
    """The names in a function and in all of the code that is nested in it."""

    globals: frozenset[str]
    # Its globals, attributes and imports alike.
    names: frozenset[str]
    # Its string constants, which `getattr` may take for names.
    strings: frozenset[str]
    imports: frozenset[ImportStatement]


def code_within(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yields `code`, and the code of every function and class that is defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_within(constant)


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> CodeNames:
    global_names, names, strings, imports = set(), set(), set(), set()
    for inner in code_within(code):
        names |= {*inner.co_names}
        strings |= {constant for constant in inner.co_consts if isinstance(constant, str)}
        steps = [step for step in dis.get_instructions(inner) if step.opname != "EXTENDED_ARG"]
        for place, step in enumerate(steps):
            if "GLOBAL" in step.opname or step.opname == "LOAD_NAME":
                global_names.add(step.argval)
            elif step.opname == "IMPORT_NAME":
                # The two instructions before an import load its level and its list of names.
                level, taken = steps[place - 2].argval, steps[place - 1].argval
                imports.add(ImportStatement(level, step.argval, taken or ()))
    return CodeNames(
        frozenset(global_names), frozenset(names), frozenset(strings), frozenset(imports)
    )


def absolute_name(module: str, level: int, package: str) -> str:
    """Resolves the module of an import statement that stands in `package`."""
    if not level:
        return module
    base = package.rsplit(".", level - 1)[0]
    return f"{base}.{module}" if module else base


def imports_of(function: types.FunctionType) -> Iterator[str]:
    """Yields each module that the function imports, and each name that could be a submodule."""
    package = function.__globals__.get("__package__") or ""
    for statement in sorted(names_in(function.__code__).imports):
        yield (module := absolute_name(statement.module, statement.level, package))
        yield from (f"{module}.{name}" for name in statement.names)


@functools.lru_cache(maxsize=4096)
def digest_of_code(code: types.CodeType, may_have_moved: bool = False) -> bytes:
    """Returns a digest that leaves out the file and the lines where the code stands.

    From Python 3.13 on, the body of a class holds the number of its first line. With
    `may_have_moved`, such a body counts only by its names and its methods.
    """
    constants: list[object] = []
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            constant = [digest_of_code(constant, may_have_moved)]
        elif type(constant) is frozenset:
            constant = {"in any order": sorted(map(repr, constant))}
        constants.append(constant)
    parts: list[object] = [code.co_name, code.co_names]
    if may_have_moved and "__firstlineno__" in code.co_names:
        parts += [constant for constant in constants if type(constant) is list]
    else:
        parts += [constants, code.co_code, getattr(code, "co_exceptiontable", b"")]
        parts += [code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount]
        parts += [code.co_varnames, code.co_freevars, code.co_cellvars]
        parts.append(code.co_flags & ~_CO_NESTED)
    return hashlib.sha256(ascii(parts).encode()).digest()
