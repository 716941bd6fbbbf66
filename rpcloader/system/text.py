"""Shows and splits text that comes from a user or another machine."""

import math
import os
import shlex
from collections.abc import Iterable, Sequence
from typing import IO

_LAST_LINES = 12
_TAIL_BYTES = 8192


def plain(value: object) -> str:
    """Returns `value` as text, escaping whatever could move the cursor, or colour or reorder it."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def first_few(names: Sequence[str], most: int) -> str:
    """Lists at most `most` names, as in "a, b and 7 more"."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def number_in(text: str) -> float:
    """Returns NaN for text that is no number, which then fails any check of its range."""
    try:
        return float(text)
    except ValueError:
        return math.nan


def without_build(version: str) -> str:
    """Drops the part of a version after +. It names the build, and CPU nodes may have another."""
    return version.partition("+")[0]


def byte_size(count: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def last_lines(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
    return quoted_end(log.read().decode(errors="replace"))


def quoted_end(text: str) -> str:
    """Returns the last lines of `text`, indented to stand under a message."""
    return "\n".join(f"  {plain(line)}" for line in text.strip().splitlines()[-_LAST_LINES:])


def split_words(given: str | Iterable[str], what: str, example: str) -> tuple[str, ...]:
    """Splits text as a shell would, but expands and runs nothing in it."""
    try:
        words = tuple(shlex.split(given) if isinstance(given, str) else given)
    except ValueError as error:
        raise ValueError(f"can't split {what} {given!r}: {error}") from None
    if not all(isinstance(word, str) and "\0" not in word for word in words):
        raise TypeError(f"{what} must be text, such as {example}, not {given!r}")
    return words
