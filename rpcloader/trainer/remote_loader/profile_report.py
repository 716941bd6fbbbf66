"""What `loader.profile()` returns: a table of where a sample's time goes, and a trace."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rpcloader.net.messages import PartCost, Stage, Timing, Trace
from rpcloader.system.text import plain

_MAX_PRINTED_ROWS = 12


class TracedBatch(NamedTuple):
    node: str
    timing: Timing
    transfer_s: float
    # When the trainer's wait for the batch began and ended, by the trainer's clock.
    asked_at: float
    arrived_at: float

    @property
    def trace(self) -> Trace:
        assert self.timing.trace
        return self.timing.trace


class ProfileRow(NamedTuple):
    """One part of the pipeline, in seconds for each sample, without the parts inside it."""

    stage: Stage
    name: str
    running_s: float
    waiting_s: float

    @property
    def total_s(self) -> float:
        return self.running_s + self.waiting_s


class LoaderProfile:
    """A profile prints as a short table. `rows` has every part, slowest first."""

    def __init__(self, batches: list[TracedBatch]) -> None:
        self._batches = batches
        self.samples = sum(batch.timing.samples for batch in batches)
        costs: defaultdict[tuple[Stage, str], list[PartCost]] = defaultdict(list)
        for batch in batches:
            for cost in (
                *batch.trace.costs,
                PartCost("coding", "compressing and copying", running_s=batch.timing.pack_s),
                PartCost("transfer", "network", waiting_s=batch.transfer_s),
            ):
                costs[cost.stage, cost.name].append(cost)
        rows = (
            ProfileRow(
                *part,
                sum(cost.running_s for cost in each) / self.samples,
                sum(cost.waiting_s for cost in each) / self.samples,
            )
            for part, each in costs.items()
        )
        self.rows = sorted(rows, key=lambda row: row.total_s, reverse=True)

    def __repr__(self) -> str:
        if not self.rows:
            return "The loader gave no batch to profile."
        shown, rest = self.rows[:_MAX_PRINTED_ROWS], self.rows[_MAX_PRINTED_ROWS:]
        if rest:
            sums = sum(row.running_s for row in rest), sum(row.waiting_s for row in rest)
            shown.append(ProfileRow("other", f"{len(rest)} more", *sums))
        total_s = sum(row.total_s for row in self.rows)
        width = max(len(plain(row.name)) for row in shown)
        return "\n".join(
            [
                f"{total_s * 1e3:.2f} ms a sample, over {self.samples:,} samples",
                f"{'stage':9}  {'name':{width}}  running ms  waiting ms  share",
                *(
                    f"{row.stage:9}  {plain(row.name):{width}}  {row.running_s * 1e3:10.3f}  "
                    f"{row.waiting_s * 1e3:10.3f}  {row.total_s / total_s:5.0%}"
                    for row in shown
                ),
            ]
        )

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a file in the Trace Event format, which Perfetto and chrome://tracing open."""
        Path(path).write_text(json.dumps({"traceEvents": list(self._events())}))

    def _events(self) -> Iterator[dict[str, Any]]:
        origin = min((batch.asked_at for batch in self._batches), default=0.0)
        nodes = sorted({batch.node for batch in self._batches})
        yield from _track(1, "trainer", 1, "waits in next()")
        for position, batch in enumerate(self._batches):
            times = batch.asked_at - origin, batch.arrived_at - origin
            yield _slice(1, 1, "waiting", f"wait for batch {position}", *times)
        for process, node in enumerate(nodes, start=2):
            own = {n: batch for n, batch in enumerate(self._batches) if batch.node == node}
            for pid in {batch.trace.pid for batch in own.values()}:
                yield from _track(process, node, pid, "worker")  # Perfetto appends the pid.
            # Clocks differ. A node's times are shifted so that no batch ends after it arrived.
            shift_s = min(
                b.arrived_at - b.transfer_s - b.timing.pack_s - b.trace.ended_at - origin
                for b in own.values()
            )
            for position, batch in own.items():
                for stage, name, start, end in _spans_of(position, batch):
                    yield _slice(
                        process, batch.trace.pid, stage, name, start + shift_s, end + shift_s
                    )


def _spans_of(position: int, batch: TracedBatch) -> Iterator[tuple[str, str, float, float]]:
    trace = batch.trace
    coded_at = trace.ended_at + batch.timing.pack_s
    yield "batch", f"batch {position}", trace.started_at, coded_at
    yield from ((span.stage, span.name, span.started_at, span.ended_at) for span in trace.spans)
    if batch.timing.pack_s:
        yield "coding", "compressing and copying", trace.ended_at, coded_at


def _track(process: int, name: str, thread: int, thread_name: str) -> Iterator[dict[str, Any]]:
    for kind, label in (("process_name", name), ("thread_name", thread_name)):
        yield {"ph": "M", "name": kind, "pid": process, "tid": thread, "args": {"name": label}}


def _slice(
    process: int, thread: int, stage: str, name: str, start_s: float, end_s: float
) -> dict[str, Any]:
    start_us, end_us = round(start_s * 1e6), round(end_s * 1e6)
    where = {"pid": process, "tid": thread, "ts": start_us, "dur": end_us - start_us}
    return {"ph": "X", "cat": stage, "name": name, **where}
