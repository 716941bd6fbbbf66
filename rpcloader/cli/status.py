"""`rpcloader status`: the nodes' states as a table or as JSON, once or live."""

import json
import math
import shutil
import sys
import time
from collections import defaultdict
from contextlib import closing
from typing import NoReturn

from msgspec.structs import asdict

from rpcloader.cli.observer import Observer
from rpcloader.cli.poll_nodes import NodePoller, NodeReport, NodeState, PoolReport
from rpcloader.cli.terminal import byte_rate, columns, table
from rpcloader.net.addresses import WorkerList
from rpcloader.net.keys import Key
from rpcloader.system.text import byte_size, counted, plain

_VERSION_HEADINGS = ("NODE", "STATE", "RPCLOADER", "PYTHON", "TORCH")
_FIGURE_HEADINGS = ("BUSY", "LOAD", "MEMORY", "TRAINERS", "SAMPLES/S", "SENT")
_TRAINER_HEADINGS = ("TRAINER", "NODES", "BUSY", "SAMPLES")
_CACHE_HEADINGS = ("CACHE OF", "HITS", "MISSES", "HIT RATE", "ENTRIES", "MEMORY", "DISK")
_CLEAR_SCREEN = "\x1b[H\x1b[J"
# How long a silent node may hold up a live update.
_PATIENCE_S = 1.0
_GIB = 1 << 30


def show(workers: WorkerList, key: Key, as_json: bool) -> bool:
    """Prints the nodes' states once, and returns True if all are up."""
    with closing(Observer(key)) as observer:
        report = NodePoller(observer, workers).take()
    print(json.dumps(_as_data(report), indent=2) if as_json else "\n".join(_as_lines(report)))
    return report.all_up


def watch(workers: WorkerList, key: Key, as_json: bool, interval_s: float) -> NoReturn:
    with closing(Observer(key)) as observer:
        poller = NodePoller(observer, workers)
        while True:
            next_at = time.monotonic() + interval_s
            report = poller.take(patience_s=_PATIENCE_S)
            if as_json:
                print(json.dumps(_as_data(report)), flush=True)
            else:
                _draw([time.strftime("%Y-%m-%d %H:%M:%S"), *_as_lines(report)])
            time.sleep(max(0.0, next_at - time.monotonic()))


def _draw(lines: list[str]) -> None:
    if sys.stdout and sys.stdout.isatty():
        print(_CLEAR_SCREEN + "\n".join(_fitted(lines, *shutil.get_terminal_size())), flush=True)
    else:
        print("\n".join(lines), end="\n\n", flush=True)


def _fitted(lines: list[str], width: int, height: int) -> list[str]:
    """Cuts lines off the end, since those that scroll off the top are lost at each update."""
    rows_left = height - 2  # One row is the cursor's, and one says that there is more.
    for index, line in enumerate(lines):
        rows_left -= max(1, math.ceil(columns(line) / width))
        if rows_left < 0:
            return [*lines[:index], f"... and {counted(len(lines) - index, 'more line')}"]
    return lines


def _as_lines(report: PoolReport) -> list[str]:
    tables = _node_table(report), _trainer_table(report), _cache_table(report)
    blocks = [[_summary(report)], *tables, _notes(report)]
    return [line for block in blocks if block for line in ("", *block)][1:]


def _summary(report: PoolReport) -> str:
    up = [node.status for node in report.nodes if node.status and node.state is NodeState.UP]
    summary = f"{len(up)} of {counted(len(report.nodes), 'node')} up"
    if not up:
        return summary
    return (
        f"{summary}, {sum(status.busy_workers for status in up)} of "
        f"{counted(sum(status.workers for status in up), 'worker')} busy, "
        f"{sum(status.samples_per_s for status in up):,.0f} samples/s, "
        f"{byte_rate(sum(status.bytes_per_s for status in up))}"
    )


def _node_table(report: PoolReport) -> list[str]:
    if not report.nodes:
        return []
    headings = _VERSION_HEADINGS + _FIGURE_HEADINGS
    figures = range(len(_VERSION_HEADINGS), len(headings))
    return table([headings, *map(_node_row, report.nodes)], right_aligned=figures)


def _node_row(node: NodeReport) -> list[str]:
    welcome, status = node.welcome, node.status
    if welcome is None or status is None:
        return [str(node.address), node.state.value]
    return [
        str(node.address),
        node.state.value,
        welcome.version,
        welcome.python,
        status.libraries.get("torch", "loading"),
        f"{status.busy_workers}/{status.workers}",
        f"{status.load_average:.1f}",
        f"{status.memory_used_bytes / _GIB:.1f}/{status.memory_limit_bytes / _GIB:.1f} GiB",
        str(len(status.trainers)),
        f"{status.samples_per_s:,.0f}",
        byte_rate(status.bytes_per_s),
    ]


def _trainer_table(report: PoolReport) -> list[str]:
    shares = defaultdict(list)
    for node in report.nodes:
        for trainer in node.status.trainers if node.status else ():
            shares[trainer.name].append((node.address, trainer))
    rows = [
        [
            name,
            str(len({address for address, _ in found})),
            str(sum(trainer.running for _, trainer in found)),
            f"{sum(trainer.samples for _, trainer in found):,}",
        ]
        for name, found in sorted(shares.items())
    ]
    return table([_TRAINER_HEADINGS, *rows], right_aligned=(1, 2, 3)) if rows else []


def _cache_table(report: PoolReport) -> list[str]:
    """Has a row for each node whose cache has been used."""
    caches = [(node.address, node.status.cache) for node in report.nodes if node.status]
    rows = [
        [
            str(address),
            f"{cache.hits:,}",
            f"{cache.misses:,}",
            f"{cache.hits / max(1, cache.hits + cache.misses):.0%}",
            f"{cache.entries:,}",
            f"{byte_size(cache.memory_bytes)} of {byte_size(cache.max_memory_bytes)}",
            byte_size(cache.disk_bytes),
        ]
        for address, cache in caches
        if cache.hits or cache.misses or cache.disk_bytes
    ]
    figures = range(1, len(_CACHE_HEADINGS))
    return table([_CACHE_HEADINGS, *rows], right_aligned=figures) if rows else []


def _notes(report: PoolReport) -> list[str]:
    concerned = defaultdict(list)
    for node in report.nodes:
        if node.note:
            concerned[node.note].append(str(node.address))
    notes = [f"{', '.join(addresses)}: {note}" for note, addresses in concerned.items()]
    return [plain(note) for note in (*notes, *report.folder_problems)]


def _as_data(report: PoolReport) -> dict[str, object]:
    return {
        "time": time.time(),
        "all_up": report.all_up,
        "folder_problems": report.folder_problems,
        "nodes": [_node_as_data(node) for node in report.nodes],
    }


def _node_as_data(node: NodeReport) -> dict[str, object]:
    data: dict[str, object] = {
        "address": str(node.address),
        "state": node.state.value,
        "note": node.note,
    }
    welcome, status = node.welcome, node.status
    if welcome and status:
        data |= asdict(status)
        versions = {"rpcloader": welcome.version, "python": welcome.python}
        del data["libraries"]
        data["versions"] = versions | status.libraries
        data["cache"] = asdict(status.cache)
        data["trainers"] = [
            # Scripts know the count of replicas as "jobs".
            {"name": t.name, "jobs": t.replicas, "running": t.running, "samples": t.samples}
            for t in status.trainers
        ]
    return data
