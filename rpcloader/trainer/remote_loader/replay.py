"""`loader.replay()`: remembers how an epoch's batches were made, to make one again inline."""

from collections import OrderedDict
from dataclasses import replace
from typing import Any, NamedTuple

from rpcloader.errors import DatasetMismatchError, warn_user
from rpcloader.net.addresses import WorkerList
from rpcloader.payload.pickling import Payload
from rpcloader.trainer.client import calls
from rpcloader.trainer.client.connections import PoolConnections
from rpcloader.trainer.client.deployment import Deployment
from rpcloader.trainer.client.result_queue import unpack
from rpcloader.trainer.epochs.iterable_epoch import IterableEpoch
from rpcloader.trainer.epochs.position import Position
from rpcloader.trainer.epochs.stream_cursor import (
    BatchFeed,
    StreamCursor,
    StreamPlan,
    StreamProgress,
)
from rpcloader.trainer.remote_loader.dataset_versions import EpochVersion
from rpcloader.trainer.scheduling.deployment_spec import DeploymentSpec
from rpcloader.trainer.scheduling.records import Task
from rpcloader.usercode.capture.shared_state import ValueLog

_MAX_REMEMBERED_BYTES = 32 << 20
_ENTRY_BYTES = 400
_INLINE = WorkerList((), None, (), inline=True)


class _StreamPlace(NamedTuple):
    """A stream, and its cursor just before the batch."""

    plan: StreamPlan
    cursor: StreamCursor
    feed: BatchFeed | None
    shared: dict[int, ValueLog]

    @property
    def size(self) -> int:
        return len(self.cursor.state or b"")


class BatchHistory:
    """One epoch's delivered batches by position, as many of the latest as fit in its memory."""

    def __init__(self, version: EpochVersion, advice: str) -> None:
        """`advice` tells the user how to see a failure here, and may name its `{position}`."""
        self._version, self._advice = version, advice
        self._sources: OrderedDict[int, Payload | _StreamPlace] = OrderedDict()
        self._bytes = 0

    def note(self, batches: object, before: Position, task: Task) -> None:
        """Remembers how to make the task's batch again. `before` is the Position without it."""
        # The loop counts batches as they come, also with in_order=False.
        position, source = before.total, task.request
        if isinstance(batches, IterableEpoch):
            progress, cursors = batches.progress, before.cursors
            stream, position = task.position % len(cursors), sum(c.delivered for c in cursors)
            plan = replace(progress.plan, only=stream)
            source = _StreamPlace(plan, cursors[stream], progress.feed, progress.shared)
        self._sources[position] = source
        self._bytes += source.size + _ENTRY_BYTES
        while self._bytes > _MAX_REMEMBERED_BYTES and len(self._sources) > 1:
            self._bytes -= self._sources.popitem(last=False)[1].size + _ENTRY_BYTES

    def advice(self, has_crashed: bool) -> str:
        """Tells the user how to replay the batch that was noted last."""
        caution = "Save your work first, as the same crash would end the trainer. " * has_crashed
        return caution + self._advice.format(position=next(reversed(self._sources)))

    def replay(self, position: int) -> Any:
        known = list(self._sources)
        if -len(known) <= position < 0:
            position = known[position]
        if position not in self._sources:
            kept = f"batches {min(known)} to {max(known)} can be" if known else "none can be yet"
            raise IndexError(
                f"batch {position} can't be replayed, and {kept}. Only the latest batches that "
                "this loader has delivered in its current or last epoch are remembered."
            )
        source, what = self._sources[position], f"the replay of batch {position}"
        build_steps, options = (
            self._version.latest.build_steps,
            self._version.latest.pool.connections.options,
        )
        if changed := [where for where in build_steps.sent.changed() if where.kind == "module"]:
            warn_user(
                f"{changed[0]} has changed since the epoch began, and {what} sees its new value."
            )
        connections = PoolConnections(_INLINE, replace(options, min_nodes=1), explicit=False)
        deployment = Deployment(connections, DeploymentSpec(build_steps.steps, f"for {what}"))
        try:
            if isinstance(source, Payload):
                return unpack(calls.exchange(deployment, source, what), what)
            return _read_again(deployment, source, what)
        finally:
            deployment.close()


def _read_again(deployment: Deployment, place: _StreamPlace, what: str) -> Any:
    progress = StreamProgress(
        replace(place.plan, timeout_s=0, trusts_state=True), [place.cursor], feed=place.feed
    )
    progress.shared = place.shared
    cause = (
        "Its stream depends on more than its files and its seeds, such as a generator without a "
        "seed or a large attribute that an earlier epoch changed."
    )
    try:
        task = IterableEpoch(lambda: deployment, progress).next_ready()
    except DatasetMismatchError:
        raise DatasetMismatchError(f"{what} can't find its way to that batch. {cause}") from None
    if task is None:
        raise IndexError(f"in {what} its stream ended earlier than it did on the node")
    if place.cursor.next_digest not in (None, progress.cursors[0].next_digest):
        warn_user(f"{what} differs from what the node made. {cause}")
    return unpack(task.outcome, what)
