"""An epoch over a map-style dataset: draws ahead, and chooses which workers make the batches."""

import contextlib
import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from rpcloader.errors import RpcLoaderError, worded
from rpcloader.payload.buffers.allocators import Allocator
from rpcloader.trainer.client.deployment import Deployment
from rpcloader.trainer.epochs.checkpoint_format import Draws
from rpcloader.trainer.epochs.epoch_indices import EpochIndices
from rpcloader.trainer.epochs.iterable_epoch import IdleWorkers, IterableEpoch
from rpcloader.trainer.epochs.map_style import probing
from rpcloader.trainer.epochs.map_style.batch_requests import BATCHES_PER_WORKER, BatchRequests
from rpcloader.trainer.epochs.map_style.generator_keys import GeneratorKeys
from rpcloader.trainer.epochs.map_style.plan import DatasetVersion, MapPlan
from rpcloader.trainer.epochs.map_style.pool_batches import PoolBatches
from rpcloader.trainer.epochs.map_style.trainer_check import TrainerCheck, TrainersDataset
from rpcloader.trainer.epochs.skipping import cause_of
from rpcloader.trainer.epochs.stream_cursor import StreamProgress
from rpcloader.trainer.scheduling.records import Task

logger = logging.getLogger(__name__)

NO_SKIPPING = (
    "skip_errors can't be used on torch's own workers, since trying a batch's samples again would "
    'change the worker\'s later batches. Catch the error in the dataset, or pass seeding="batch".'
)


class Carried(NamedTuple):
    """What an epoch takes over from the loader's earlier ones."""

    keys: GeneratorKeys
    # Where torch's own workers would start, and their processes if those persist.
    streams: StreamProgress
    idle: IdleWorkers


class WorkerBatches(IterableEpoch):
    """Gives the batches in turn to torch's own workers, for `seeding="worker"`.

    Each worker is a stream whose reads carry their indices. So a lost one is replaced, and checked,
    as any stream is: by making its batches again.
    """

    def __init__(
        self,
        deployment: Deployment,
        indices: EpochIndices,
        drawn: BatchRequests,
        allocator: Allocator | None,
        carried: Carried,
    ) -> None:
        super().__init__(lambda: deployment, carried.streams, allocator, carried.idle)
        self._indices, self._drawn = indices, drawn

    def submit(self) -> None:
        """Feeds the streams the batches that have been drawn since the last call."""
        feed, pending, streams = self.progress.feed, self._drawn.pending, self._streams
        assert feed
        first = len(feed.batches)
        while len(feed.batches) in pending:
            feed.batches.append(pending[len(feed.batches)].inline())
        has_just_ended = self._indices.exhausted and not feed.is_complete
        feed.is_complete = self._indices.exhausted
        if streams and not has_just_ended:
            streams = [streams[n % len(streams)] for n in range(first, len(feed.batches))]
        for stream in streams:
            stream.request_more()

    def next_ready(self) -> Task | None:
        task, due = super().next_ready(), self._indices.delivered
        if due < self._indices.drawn and (task is None or task.position != due):
            raise RpcLoaderError(
                f"the worker that was to make batch {due} has ended after an earlier error, and "
                "no other has its state. Start a new epoch."
            )
        return task

    def describe(self, task: Task) -> str:
        return self._drawn.describe(task.position, self._drawn.pending[task.position])


class MapEpoch:
    """Delivers each batch of the sampler once.

    The workers start on the batches at once. The first batch is held back until a node's samples
    match the trainer's and, with `seeding="auto"`, are known not to depend on their worker.
    """

    def __init__(
        self,
        version: Callable[[], DatasetVersion],
        indices: EpochIndices,
        plan: MapPlan,
        carried: Carried,
        own: TrainersDataset,
        allocator: Allocator | None,
        saved: Draws | None = None,
        may_start_spent: bool = False,
    ) -> None:
        """`version` is called after the first draws, as the sampler may change the dataset."""
        # The indices and torch's own workers advance together, so they share one position.
        self.bookmark = indices.bookmark = carried.streams.bookmark
        self.drawn = BatchRequests(indices, plan, saved, may_start_spent)
        self.batches: PoolBatches | WorkerBatches | None = None
        self._indices, self._plan, self._carried = indices, plan, carried
        self._version, self._allocator = version, allocator
        self._deployment: Deployment | None = None
        # The next two are dropped once the epoch has been checked.
        self._own: TrainersDataset | None = own
        self._check: TrainerCheck | None = None
        self._needs_check = True

    @property
    def finished(self) -> bool:
        return self._indices.is_finished_at(self.bookmark.now)

    @property
    def own_workers(self) -> int | None:
        """The number of torch's own workers that the epoch runs on, or None if it uses the pool."""
        return self._carried.streams.plan.count if self._indices.seeding == "worker" else None

    def prime(self) -> None:
        self.drawn.prime()
        is_by_worker = (
            self._version().findings.depends_on_worker or self._indices.seeding == "worker"
        )
        progress, pending = self._carried.streams, self.drawn.pending
        if is_by_worker and self._plan.persistent and progress.feed:
            # Even if the loop reads nothing, torch's workers make these and keep the effects.
            progress.feed.batches = [pending[position].inline() for position in sorted(pending)]
            progress.has_begun = True

    def next_ready(self) -> Task | None:
        """Waits for the next batch, and returns None at the epoch's end."""
        indices = self._indices
        indices.is_read = True
        self.drawn.fill(self._submit)
        if self.batches is None and indices.delivered < indices.drawn:
            self._open()
        self._submit()
        if self._own and self._deployment:
            self._start_check(self._deployment)
            if self._check and not self._check.is_first:
                self._run_check(self._check.compare_again)
        task = self.batches.next_ready() if self.batches else None
        if task is None:
            error, indices.error = indices.error, None
            if error:
                raise error
            if self._deployment and self._deployment.usable:
                self._deployment.shared_values.refuse_large_changes()
                self._deployment.wait_for_probes()  # A short epoch must get its warnings too.
        elif self._own:
            self._examine_samples(task)
            self._own = None
            return self.next_ready()
        return task

    def _start_check(self, deployment: Deployment) -> None:
        version, plan = self._version(), self._plan
        findings = version.findings
        # Persistent workers are checked once, since torch's would miss later changes too.
        is_due = deployment.spec.probe and not (plan.persistent and findings.checked)
        is_possible = findings.trainer_can_load and not deployment.spec.records.fork_hangs
        if self._own and self._needs_check and not self._check and is_due and is_possible:
            self._check = TrainerCheck(self._own, version, deployment, plan)

    def _run_check(self, compare: Callable[[], None]) -> None:
        """Runs the check. If that raises or is interrupted, the next read starts a new one."""
        check, self._check = self._check, None
        assert check
        with contextlib.closing(check):
            compare()
        self._needs_check = False

    def _examine_samples(self, first: Task) -> None:
        """Checks the nodes and picks the seeding. The first batch is here, so its samples load."""
        deployment, is_open = self._deployment, self._indices.seeding == "auto"
        assert deployment
        if not (is_open or self._check):
            return
        loadable = self.drawn.probe_of_batch(first.position)
        evidence, has_failed = None, cause_of(first.outcome) is not None
        if loadable.keys:
            if has_failed and self._check and self._own and self._own.can_fall_back:
                self._check.explain_failure(loadable)
            probe, sampled = probing.first_samples(deployment, loadable, self._plan.timeout_s)
            if self._check:
                self._run_check(partial(self._check.compare_first, probe, sampled))
            if is_open and not (has_failed or sampled.has_loaded_any):
                evidence = "a sample can't be loaded by itself, so for all we can tell it"
            elif is_open:
                evidence = probing.find_dependence(deployment, probe, sampled, self._plan.timeout_s)
        if is_open:
            self._choose_seeding(deployment, evidence)

    def _submit(self) -> None:
        if self.batches:
            self.batches.submit()

    def _open(self) -> None:
        indices, version, plan = self._indices, self._version(), self._plan
        if indices.seeding == "auto" and version.findings.depends_on_worker is not None:
            indices.seeding = "worker" if version.findings.depends_on_worker else "batch"
        # Probes always use the present seeding, so they can't show whether old seeding repeats.
        is_old = plan.has_old_seeding and indices.seeding != "worker"
        probed_for = "auto" if is_old else indices.seeding
        deployment = self._deployment = version.deploy(self.drawn.probe(version.length), probed_for)
        if not deployment.started:
            self._start_check(deployment)  # The fork works while the nodes build.
        if indices.seeding == "worker":
            if plan.skip_errors:
                raise ValueError(worded(NO_SKIPPING))
            self.drawn.needed_ahead = plan.torch_lookahead or BATCHES_PER_WORKER
            self.batches = WorkerBatches(
                deployment, indices, self.drawn, self._allocator, self._carried
            )
            return
        deployment.set_prefetch_factor(plan.prefetch_factor)
        deployment.wait_until_started(plan.timeout_s)
        self.batches = PoolBatches(
            deployment, indices, self.drawn, plan, self._allocator, self._carried.keys, version
        )

    def _choose_seeding(self, deployment: Deployment, evidence: str | None) -> None:
        assert self.batches
        self._version().findings.depends_on_worker = evidence is not None
        if evidence is None:
            self._indices.seeding = "batch"
            return
        batches, self.batches = self.batches, None
        batches.close()
        records = deployment.spec.records
        if not records.has_told_of_dependence:
            records.has_told_of_dependence = True
            logger.warning(
                "rpcloader: %s depends on the worker that loads it, so this loader uses torch's "
                "own %d worker(s) and not the whole pool. For more, %s.",
                evidence,
                self._carried.streams.plan.count,
                worded("raise num_workers"),
            )

    def look_ahead(self) -> None:
        """Learns, for a checkpoint, whether torch's own workers have ended their pass."""
        if isinstance(self.batches, WorkerBatches) and self.finished:
            self.batches.look_ahead()

    def close(self) -> None:
        if self._check:
            self._check.close()
        if self.batches:
            self.batches.close()
        self._indices.stop()
        self._deployment = self._own = self._check = None
        self.drawn.pending.clear()
