"""A digest of a function's compiled code, and the names that the code uses."""

import dis
import functools
import hashlib
import types
from typing import NamedTuple

_CO_NESTED = 0x10


class CodeFacts(NamedTuple):
    """Covers a function and all of the code that is nested in it."""

    # The same wherever in whichever file the function stands.
    digest: bytes
    globals: set[str]
    # The modules that its import statements bind or take names from. A relative one has its dots.
    imports: set[str]
    # Its globals, attributes and imports alike.
    names: set[str]


@functools.lru_cache(maxsize=4096)
def facts_of(code: types.CodeType) -> CodeFacts:
    found = CodeFacts(b"", set(), set(), set(code.co_names))
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for place, step in enumerate(steps):
        if "GLOBAL" in step.opname or step.opname == "LOAD_NAME":
            found.globals.add(step.argval)
        elif step.opname == "IMPORT_NAME":
            level, takes_names = steps[place - 2].argval, steps[place - 1].argval
            found.imports.add(
                "." * level + (step.argval if takes_names else step.argval.split(".")[0])
            )
    parts: list[object] = [code.co_name, code.co_code, getattr(code, "co_exceptiontable", b"")]
    parts += [code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount]
    parts += [code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars]
    parts.append(code.co_flags & ~_CO_NESTED)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            constant, *inner = facts_of(constant)
            for names, more in zip(found[1:], inner, strict=True):
                names.update(more)
        parts.append(sorted(map(repr, constant)) if type(constant) is frozenset else constant)
    return found._replace(digest=hashlib.sha256(ascii(parts).encode()).digest())
