"""Compares pickles from different processes, which order sets and share strings differently."""

import io
import pickletools
from collections.abc import Iterator

# Going through a pickle in Python takes about a second for this much.
_MAX_BYTES = 4 << 20
_TEXTS = {"SHORT_BINUNICODE", "BINUNICODE"}
_ATOMS = {"text", "BININT", "BININT1", "BININT2", "BINFLOAT", "NONE", "NEWTRUE", "NEWFALSE"}


def canonical(pickled: bytes) -> bytes:
    """Returns bytes that are equal only for pickles of equal objects. They can't be unpickled.

    Strings stand by value, and sets of strings and numbers are sorted. A large pickle is returned
    as it is.
    """
    if len(pickled) > _MAX_BYTES:
        return pickled
    steps: list[tuple[str, object]] = []
    # For each entry of the memo: its string, or its number among the entries that are no strings.
    memo: list[tuple[str, object]] = []
    objects = 0
    for name, argument in _opcodes(pickled):
        if name == "MEMOIZE":
            is_text = steps[-1][0] == "text"
            objects += not is_text
            memo.append(steps[-1] if is_text else ("object", objects))
            if not is_text:
                steps.append((name, None))
        elif name in ("BINGET", "LONG_BINGET"):
            assert isinstance(argument, int)
            steps.append(memo[argument])
        elif name != "FRAME":
            if name in ("ADDITEMS", "FROZENSET"):
                _sort_items(steps)
            steps.append(("text" if name in _TEXTS else name, argument))
    return ascii(steps).encode()


def _opcodes(pickled: bytes) -> Iterator[tuple[str, object]]:
    """Yields the opcodes of all pickles in the bytes, since a request may be two with one memo."""
    file = io.BytesIO(pickled)
    while file.tell() < len(pickled):
        yield from ((opcode.name, argument) for opcode, argument, _ in pickletools.genops(file))


def _sort_items(steps: list[tuple[str, object]]) -> None:
    first = len(steps)
    while steps[first - 1][0] in _ATOMS:
        first -= 1
    if steps[first - 1][0] == "MARK":
        steps[first:] = sorted(steps[first:], key=repr)
