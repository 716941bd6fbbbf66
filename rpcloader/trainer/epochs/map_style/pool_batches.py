"""Gives each of an epoch's batches to any worker of the pool, with seeds of its own."""

import logging
import pickle

from rpcloader.payload import requests
from rpcloader.payload.buffers.allocators import Allocator
from rpcloader.payload.exceptions import add_note
from rpcloader.payload.pickling import Payload, pack_batch, pack_request, with_seeds
from rpcloader.trainer.client.deployment import Deployment
from rpcloader.trainer.client.result_queue import ResultQueue
from rpcloader.trainer.epochs import skipping
from rpcloader.trainer.epochs.checkpoint_format import Skipped
from rpcloader.trainer.epochs.epoch_indices import EpochIndices
from rpcloader.trainer.epochs.map_style.batch_requests import (
    BATCHES_PER_WORKER,
    BatchRequests,
    batch_in,
)
from rpcloader.trainer.epochs.map_style.generator_keys import GeneratorKeys
from rpcloader.trainer.epochs.map_style.plan import DatasetVersion, MapPlan
from rpcloader.trainer.epochs.sampling import without_numpy
from rpcloader.trainer.scheduling.records import Task
from rpcloader.usercode.capture.shared_state import ValueLog

logger = logging.getLogger(__name__)

# With this many batches ready, asking the nodes for more can wait for a convenient moment.
_WELL_STOCKED = 16
# A `worker_init_fn` slower than this is begun in all workers while one of them finds the keys.
_SLOW_INIT_S = 0.05


class PoolBatches:
    """Keeps tasks in flight for the batches that have been drawn.

    The requests and the epoch's Position are all that it needs to go on. If Ctrl-C comes while the
    tasks are being changed, they are all dropped and submitted anew.
    """

    def __init__(
        self,
        deployment: Deployment,
        indices: EpochIndices,
        drawn: BatchRequests,
        plan: MapPlan,
        allocator: Allocator | None,
        keys: GeneratorKeys,
        version: DatasetVersion,
    ) -> None:
        self._deployment: Deployment | None = deployment
        self._indices, self._drawn, self._plan, self._allocator = indices, drawn, plan, allocator
        self._keys, self._findings, self._bookmark = keys, version.findings, indices.bookmark
        self._token = plan.base_seed if plan.persistent else object()
        self._seeds = b""
        # The shared values of each position, and the last change that the tasks reflect.
        self._shared, self._applied_change = ValueLog(), 0
        self._is_torn = False
        self._results: ResultQueue | None = None
        # The tasks that are submitted and not delivered, by position.
        self._tasks: dict[int, Task] = {}
        self._submitted_until = indices.delivered
        # For each failed batch that has been looked into: the samples left out of its new task.
        self._left_out: dict[int, tuple[Skipped, ...]] = {}
        self._over_limit: set[int] = set()

    def _start_workers(self, deployment: Deployment) -> None:
        indices, plan = self._indices, self._plan
        deployment.shared_workers.claim(self._token)
        if indices.generator_keys is None and not plan.has_old_seeding:
            early = deployment.result_queue(retry=False)
            try:
                if self._keys.init_s > _SLOW_INIT_S and not plan.persistent:
                    seeds = pickle.dumps(requests.WorkerSeeds(plan.base_seed, {}))
                    begin = pack_request(requests.BeginEpoch(seeds))
                    early.submit([Task(early.queue, n, begin) for n in range(deployment.workers)])
                indices.generator_keys = self._keys.for_epoch(deployment, self._findings, plan)
            finally:
                early.close()
        self._seeds = pickle.dumps(requests.WorkerSeeds(plan.base_seed, indices.generator_keys))

    def submit(self) -> None:
        """Submits the batches that have been drawn since the last call."""
        if self._is_torn:
            self._drop_tasks()
        deployment, pending, plan = self._deployment, self._drawn.pending, self._plan
        end = self._indices.drawn
        if deployment and deployment.shared_values and pending:
            end = min(end, self._follow_shared_values(deployment))
        if deployment is None or self._submitted_until >= end:
            return
        if not self._seeds:
            self._start_workers(deployment)
        if self._results is None:
            self._results = deployment.result_queue(
                ordered=plan.in_order, hedge=True, retry_errors=True, allocator=self._allocator
            )
        self._drawn.needed_ahead = max(
            plan.torch_lookahead, BATCHES_PER_WORKER * max(1, deployment.workers)
        )
        self._is_torn, queue = True, self._results.queue
        tasks = {
            position: Task(queue, position, self._seeded(pending[position], position))
            for position in range(self._submitted_until, end)
            if position in pending
        }
        (self._results.submit_soon if self._tasks else self._results.submit)([*tasks.values()])
        self._tasks.update(tasks)
        self._submitted_until, self._is_torn = end, False

    def _follow_shared_values(self, deployment: Deployment) -> int:
        """Gives the present values to the batches that torch would request from now on.

        Returns the position up to which batches are worth requesting. After a change, that
        position advances slowly, as the next change would waste all batches beyond torch's reach.
        """
        plan, log = self._plan, self._shared
        lag = plan.torch_lookahead if plan.lookahead is None else plan.lookahead
        first = self._drawn.delivered + lag
        if first >= log.settled_until:
            log.note(first, deployment.shared_values.changed())
        if log.last_change != self._applied_change:
            if self._submitted_until > log.last_change:
                self._drop_tasks()
            self._applied_change = log.last_change
        return 2 * first + 1 - log.last_change if log.last_change else self._indices.drawn

    def _seeded(self, request: Payload, position: int) -> Payload:
        shared = self._shared.at(position)
        seeds = pickle.dumps(pickle.loads(self._seeds)._replace(shared=shared)) if shared else b""
        return with_seeds(request, seeds or self._seeds)

    def next_ready(self) -> Task | None:
        if not self._tasks:
            return None
        task = self._wait()
        return self._skip_bad_samples(task) if self._plan.skip_errors else task

    def _wait(self) -> Task:
        deployment, results = self._deployment, self._results
        assert deployment and results
        deployment.check()
        if not (task := self._ready()):
            results.awaited = (
                self._tasks[self._bookmark.now.delivered] if self._plan.in_order else None
            )
            deployment.wait(results, self._ready, self._describe_wait, self._plan.timeout_s)
            task = self._ready()
        assert task
        return task

    def _ready(self, skip: int = 0) -> Task | None:
        if self._plan.in_order:
            task = self._tasks.get(self._bookmark.now.delivered + skip)
            return task if task and task.outcome is not None else None
        finished = self._results.finished if self._results else ()
        return finished[skip] if len(finished) > skip else None

    def ready_after(self, task: Task) -> Task | None:
        return self._ready(skip=1)

    def commit(self, task: Task) -> None:
        assert self._results
        self._is_torn, position, bookmark = True, task.position, self._bookmark
        bookmark.deliver(bookmark.now.after_batch(position, self._left_out.get(position, ())))
        del self._drawn.pending[position], self._tasks[position]
        if not self._plan.in_order:
            self._results.finished.popleft()
        later = self._tasks.get(position + _WELL_STOCKED)
        self._results.well_stocked = later is not None and later.outcome is not None
        self._results.take(task)
        self._is_torn = False

    def discard(self, task: Task) -> None:
        self._is_torn = True
        self._drawn.pending[task.position] = task.request

    def explain(self, task: Task, error: Exception) -> None:
        if task.position in self._over_limit:
            limit = self._plan.skip_errors
            add_note(
                error, f"Skipping its bad samples would exceed skip_errors={limit} this epoch."
            )

    def _drop_tasks(self) -> None:
        if self._results:
            self._results.close()
        self._results, self._tasks = None, {}
        self._submitted_until, self._is_torn = self._bookmark.now.delivered, False

    def _skip_bad_samples(self, task: Task) -> Task:
        """Returns the task to deliver: this one, or one for its batch's good samples."""
        position, plan = task.position, self._plan
        if not skipping.cause_of(task.outcome) or position in self._left_out or not plan.batched:
            return task
        assert self._deployment
        batch = batch_in(task.request)
        causes = skipping.find_bad_samples(
            self._deployment, batch, f"batch {position}", plan.timeout_s
        )
        good = skipping.without(batch.indices, causes)
        pending = (self._left_out[p] for p in self._left_out if p in self._drawn.pending)
        count = len(self._bookmark.now.skipped) + sum(map(len, pending)) + len(causes)
        if count > plan.skip_errors:
            self._over_limit.add(position)
        if count > plan.skip_errors or not causes or not good:
            return task
        left_out = tuple(
            Skipped(position=position, index=without_numpy(list(batch.indices)[row]), cause=cause)
            for row, cause in causes.items()
        )
        for each in left_out:
            logger.warning(
                "rpcloader: skipping sample %r of epoch %d: %s",
                each["index"],
                plan.epoch,
                each["cause"],
            )
        places = None if batch.places is None else skipping.without(batch.places, causes)
        self._replace(task, self._seeded(pack_batch(batch.seed, good, places), position), left_out)
        return self._skip_bad_samples(self._wait())

    def _replace(self, task: Task, request: Payload, left_out: tuple[Skipped, ...]) -> None:
        assert self._results
        self._is_torn, position = True, task.position
        self._drawn.pending[position], self._left_out[position] = request, left_out
        if not self._plan.in_order:
            self._results.finished.popleft()
        self._tasks[position] = Task(self._results.queue, position, request)
        self._results.take(task)
        self._results.submit([self._tasks[position]])
        self._is_torn = False

    def describe(self, task: Task) -> str:
        return self._drawn.describe(task.position, task.request)

    def _describe_wait(self) -> str:
        assert self._deployment
        task = self._tasks[self._bookmark.now.delivered]
        return self.describe(task) + self._deployment.whereabouts(task)

    def close(self) -> None:
        self._drop_tasks()
        deployment, self._deployment = self._deployment, None
        if deployment and deployment.usable and not self._plan.persistent:
            deployment.shared_workers.release(self._token)
