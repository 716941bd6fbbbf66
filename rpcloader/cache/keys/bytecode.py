"""What a function's bytecode says that it reads."""

import dis
import functools
import hashlib
import types
from collections.abc import Iterator
from typing import NamedTuple

# The ways in which code uses a variable: ("cfg", "size") for `x.cfg.size`, and () for `x` itself.
Uses = frozenset[tuple[str, ...]]
WHOLE: Uses = frozenset([()])
# As the names to import, makes `__import__` return the module that is named, and not its package.
ITSELF = ("__name__",)

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_MODULE_SOURCES = ("import_module", "__import__", "modules")
_LOCAL_ACCESSES = frozenset([*dis.haslocal, *dis.hasfree])
# These only hand a variable on to nested code, whose own uses of it are counted.
_HANDOVERS = ("MAKE_CELL", "LOAD_CLOSURE")


class ImportStatement(NamedTuple):
    name: str
    names_from: tuple[str, ...] | None
    level: int


class Reads(NamedTuple):
    """Of a function and of all the code that is nested in it."""

    # The same wherever in whichever file the function stands.
    digest: bytes
    globals: dict[str, Uses]
    # Its parameters, and its local and enclosed variables.
    variables: dict[str, Uses]
    imports: list[ImportStatement]
    names: frozenset[str]
    strings: list[str]


def _within(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _within(constant)


def _describe(constant: object) -> object:
    if isinstance(constant, frozenset):
        return sorted(map(repr, constant))
    if not isinstance(constant, types.CodeType):
        return repr(constant)
    code = constant
    return (
        (code.co_name, code.co_code, getattr(code, "co_exceptiontable", b"")),
        (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount),
        code.co_flags & ~0x10,  # Without CO_NESTED.
        (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars),
        tuple(map(_describe, code.co_consts)),
    )


@functools.lru_cache(maxsize=4096)
def digest_of(code: types.CodeType) -> bytes:
    return hashlib.sha256(ascii(_describe(code)).encode()).digest()


@functools.lru_cache(maxsize=4096)
def reads_of(code: types.CodeType) -> Reads:
    names = frozenset(name for inner in _within(code) for name in inner.co_names)
    strings = {c for inner in _within(code) for c in inner.co_consts if type(c) is str}
    reads = Reads(digest_of(code), {}, {}, [], names, sorted(strings))
    for inner in _within(code):
        steps = [step for step in dis.get_instructions(inner) if step.opname != "EXTENDED_ARG"]
        for place, step in enumerate(steps):
            if step.opname in _GLOBAL_LOADS:
                _add(reads.globals, step.argval, _attributes_after(steps, place))
            elif step.opcode in _LOCAL_ACCESSES and step.opname not in _HANDOVERS:
                # Since Python 3.13 one instruction may load two.
                *others, last = step.argval if type(step.argval) is tuple else (step.argval,)
                _add(reads.variables, last, _attributes_after(steps, place))
                for name in others:
                    _add(reads.variables, name, ())
            elif step.opname == "IMPORT_NAME":
                level, names_from = steps[place - 2].argval, steps[place - 1].argval
                reads.imports.append(ImportStatement(step.argval, names_from, level))
            if module := _module_named_after(steps, place):
                reads.imports.append(ImportStatement(module, ITSELF, 0))
    if names & {"super", "locals", "vars", "eval", "exec"}:  # These read variables unseen.
        reads.variables.update(dict.fromkeys((*code.co_varnames, *code.co_freevars), WHOLE))
    return reads


@functools.lru_cache(maxsize=4096)
def attributes_loaded_by(code: types.CodeType) -> frozenset[str]:
    steps = (step for inner in _within(code) for step in dis.get_instructions(inner))
    return frozenset(step.argval for step in steps if step.opname in _ATTRIBUTE_LOADS)


def _add(uses: dict[str, Uses], name: str, attributes: tuple[str, ...]) -> None:
    uses[name] = uses.get(name, frozenset()) | {attributes}


def _module_named_after(steps: list[dis.Instruction], place: int) -> str | None:
    """As in `import_module("name")` or `sys.modules["name"]`."""
    step = steps[place]
    if step.opname not in _GLOBAL_LOADS + _ATTRIBUTE_LOADS or step.argval not in _MODULE_SOURCES:
        return None
    first = next(later for later in steps[place + 1 :] if later.opname != "PUSH_NULL")
    is_text = first.opname == "LOAD_CONST" and type(first.argval) is str
    return first.argval if is_text and all(first.argval.split(".")) else None


def _attributes_after(steps: list[dis.Instruction], place: int) -> tuple[str, ...]:
    end = place + 1
    while steps[end].opname in _ATTRIBUTE_LOADS:
        end += 1
    end += steps[end].opname == "STORE_ATTR"
    return tuple(step.argval for step in steps[place + 1 : end])
