"""Rows as Markdown tables and as JSON."""

import json
import os
import platform
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version

from benchmarks.bench import Options
from benchmarks.results import Row, Target


def describe_machine() -> str:
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "pyzmq", "rpcdataloader"))
    python = f"Python {platform.python_version()}"
    return f"{platform.machine()}, {os.cpu_count()} cores, {python}, {packages}"


def as_markdown(rows: Sequence[Row], notes: Sequence[str], options: Options) -> str:
    parts = [
        f"{describe_machine()}. One core a side, except in `gpu`. "
        f"Median (lowest to highest) of {options.rounds} round(s) of {options.seconds:g} s."
    ]
    for table in dict.fromkeys(row.table for row in rows):
        parts += [f"### {table.title}", _table([row for row in rows if row.table == table])]
    if notes:
        parts.append("\n".join(f"- {note}" for note in notes))
    return "\n\n".join(parts)


def as_json(rows: Sequence[Row], notes: Sequence[str], options: Options) -> str:
    records = [
        {
            "table": row.table.title,
            "label": row.label,
            "rounds": row.rounds,
            "medians": {name: row.median(name) for name in row.rounds},
            "ratios": row.ratios(),
            "targets": {_target(target): row.verdict(target) for target in row.targets},
        }
        for row in rows
    ]
    document = {"machine": describe_machine(), **asdict(options), "rows": records, "notes": notes}
    return json.dumps(document, indent=2) + "\n"


def _table(rows: Sequence[Row]) -> str:
    cells = [_cells(row) for row in rows]
    headings = [heading for heading in cells[0] if any(line[heading] for line in cells)]
    lines = [headings, ["---"] * len(headings)]
    lines += [[line[heading] or "-" for heading in headings] for line in cells]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cells(row: Row) -> dict[str, str]:
    columns = row.table.columns
    return {
        "Case": row.label,
        **{name: _figure(row, name) if name in row.rounds else "" for name in columns},
        "Also": "; ".join(
            f"{name}: {_figure(row, name)}" for name in row.rounds if name not in columns
        ),
        "Ratio": "; ".join(f"{ratio:.2f}x {name}" for name, ratio in row.ratios().items()),
        "Target": "; ".join(
            f"{_target(target)}: **{row.verdict(target)}**" for target in row.targets
        ),
    }


def _figure(row: Row, contender: str) -> str:
    values, median = row.rounds[contender], _number(row.median(contender))
    if len(values) == 1:
        return median
    return f"{median} ({_number(min(values))} to {_number(max(values))})"


def _target(target: Target) -> str:
    bound = f"{target.bound:g}x {target.times}" if target.times else _number(target.bound)
    return f"{target.relation} {bound}" + (f" ({target.why})" if target.why else "")


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 3):.3g}"
