"""`seeding="worker"`: torch's own workers, which take the batches in turn and keep their state.

Each is a stream whose reads carry their indices. So one that is lost is replaced, and checked, as
any stream is: by making its batches again.
"""

from rpcloader.errors import RpcLoaderError
from rpcloader.trainer.epochs.epoch_indices import EpochIndices
from rpcloader.trainer.epochs.iterable_epoch import IterableEpoch
from rpcloader.trainer.epochs.map_style.batch_requests import BatchRequests
from rpcloader.trainer.scheduling.records import Task


class WorkerBatches:
    """Feeds the streams what the sampler gives, and keeps their cursors in step with it."""

    def __init__(self, streams: IterableEpoch, indices: EpochIndices, drawn: BatchRequests) -> None:
        self.streams = streams
        self._indices, self._drawn = indices, drawn
        feed = streams.progress.feed
        assert feed
        self._feed = feed

    def submit(self) -> None:
        feed, pending = self._feed, self._drawn.pending
        first = len(feed.batches)
        while len(feed.batches) in pending:
            feed.batches.append(pending[len(feed.batches)].inline())
        has_just_ended = self._indices.exhausted and not feed.is_complete
        feed.is_complete = self._indices.exhausted
        self.streams.request_more(None if has_just_ended else range(first, len(feed.batches)))

    def next_ready(self) -> Task | None:
        task, due = self.streams.next_ready(), self._indices.delivered
        if due < self._indices.drawn and (task is None or task.position != due):
            raise RpcLoaderError(
                f"the worker that was to make batch {due} has ended after an earlier error, and "
                "no other has its state. Start a new epoch."
            )
        return task

    def ready_after(self, task: Task) -> Task | None:
        return self.streams.ready_after(task)

    def commit(self, task: Task) -> None:
        # In this order: a checkpoint in between finds the streams ahead, and undoes their step.
        self.streams.commit(task)
        self._indices.deliver(task.position)

    def take_back(self, task: Task) -> None:
        self._indices.take_back(task.position)
        self.streams.take_back(task)

    def explain(self, task: Task, error: Exception) -> None:
        """Its errors need no note."""

    def describe(self, task: Task) -> str:
        return self._drawn.describe(task.position, self._drawn.pending[task.position])

    def close(self) -> None:
        self.streams.close()
