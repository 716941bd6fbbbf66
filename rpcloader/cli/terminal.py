"""Text for a terminal."""

import unicodedata
from collections.abc import Collection, Sequence

from rpcloader.system.text import plain

_MAX_CELL_CHARACTERS = 100


def columns(text: str) -> int:
    """How many of a terminal's columns `text` takes."""
    return sum(
        2 if unicodedata.east_asian_width(character) in "WF" else 1
        for character in text
        if unicodedata.category(character) not in ("Mn", "Me")
    )


def table(rows: Sequence[Sequence[str]], right_aligned: Collection[int] = ()) -> list[str]:
    """Lays out rows as lines of plain text. A row may be shorter than the first."""
    cells = [[_shortened(plain(cell)) for cell in row] for row in rows]
    widths = [max(columns(row[i]) for row in cells if i < len(row)) for i in range(len(rows[0]))]

    def padded(index: int, cell: str) -> str:
        padding = " " * (widths[index] - columns(cell))
        return padding + cell if index in right_aligned else cell + padding

    return ["  ".join(padded(*cell) for cell in enumerate(row)).rstrip() for row in cells]


def _shortened(cell: str) -> str:
    return cell if len(cell) <= _MAX_CELL_CHARACTERS else f"{cell[: _MAX_CELL_CHARACTERS - 3]}..."


def byte_rate(bytes_per_s: float) -> str:
    for unit, scale in (("GB/s", 1e9), ("MB/s", 1e6), ("kB/s", 1e3)):
        if bytes_per_s >= 0.9995 * scale:
            return f"{bytes_per_s / scale:.3g} {unit}"
    return f"{bytes_per_s:.0f} B/s"
