"""Shows text that comes from a user or another machine."""

from collections.abc import Sequence


def plain(value: object) -> str:
    """With escapes for whatever could move the cursor, change colours or reorder the line."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def first_few(names: Sequence[str], most: int) -> str:
    """As in "a, b and 7 more"."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
