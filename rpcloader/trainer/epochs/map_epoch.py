"""An epoch over a map-style dataset: draws ahead, and hands out batches in their order."""

import logging
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rpcloader.payload import requests
from rpcloader.payload.buffers.allocators import Allocator
from rpcloader.payload.exceptions import add_note
from rpcloader.payload.pickling import Payload, pack_batch, unpack_request
from rpcloader.torch_compat.seeding import derive_seed
from rpcloader.trainer.client.deployment import Deployment
from rpcloader.trainer.client.result_queue import ResultQueue
from rpcloader.trainer.epochs import skipping
from rpcloader.trainer.epochs.sampling import EpochIndices, to_plain
from rpcloader.trainer.scheduling.records import Task

logger = logging.getLogger(__name__)

# How far the sampler runs ahead depends on the position alone, so that the order of its draws
# among the trainer's own is the same on any pool. It ramps up to keep the first batch prompt.
_FIRST_LOOKAHEAD = 128
_LOOKAHEAD_GROWTH = 2
MAX_LOOKAHEAD = 2048
_DRAWS_PER_SUBMISSION = 8
_PROBED_SAMPLES = 6
_WELL_STOCKED = 16


@dataclass(frozen=True)
class MapPlan:
    """A loader's options as they stood when the epoch started, and what its seeds depend on."""

    base_seed: int
    epoch: int
    rank: int
    batched: bool
    lookahead: int
    prefetch_factor: int | None
    in_order: bool
    timeout_s: float
    skip_errors: int
    # The loader's `len()`. A sampler may go on past it, into epochs that the loop has yet to begin.
    length: int | None
    # How far torch's workers would draw ahead.
    torch_lookahead: int


class MapEpoch:
    """Keeps tasks in flight for the batches ahead, and gives each position out once.

    `_requests` and the indices' position are all that it needs to go on. If Ctrl-C comes while the
    tasks are being changed, they are all dropped and submitted anew.
    """

    def __init__(
        self,
        deploy: Callable[[requests.Probe, int], Deployment],
        indices: EpochIndices,
        plan: MapPlan,
        allocator: Allocator | None,
        saved: dict[str, Any] | None = None,
        may_start_spent: bool = False,
    ) -> None:
        self._deploy, self._indices, self._plan, self._allocator = deploy, indices, plan, allocator
        self._saved, self._may_start_spent = saved, may_start_spent
        self._has_begun = self._tasks_are_torn = False
        self._deployment: Deployment | None = None
        self._results: ResultQueue | None = None
        # By position, for all that are drawn and not delivered.
        self._requests: dict[int, Payload] = {}
        self._tasks: dict[int, Task] = {}
        self._submitted_until = 0
        # For each failed batch that has been looked into: the samples left out of its new task.
        self._left_out: dict[int, list[dict[str, Any]]] = {}
        self._over_limit: set[int] = set()

    @property
    def finished(self) -> bool:
        return self._indices.finished

    def next_ready(self) -> Task | None:
        """Waits for the next batch. None at the epoch's end."""
        if self._tasks_are_torn:
            self._drop_tasks()
        # Ctrl-C may have come between the beginning and the first draw.
        if self._has_begun and (self._indices.drawn or self._indices.exhausted):
            self._fill()
        else:
            self._begin()
        if not self._requests:
            error, self._indices.error = self._indices.error, None
            if error:
                raise error
            self._await_probes()
            return None
        task = self._wait()
        return self._skip_bad_samples(task) if self._plan.skip_errors else task

    def _wait(self) -> Task:
        deployment, results = self._deployment, self._results
        assert deployment and results
        deployment.wait_until_started(self._plan.timeout_s)
        deployment.check()
        if not (task := self._ready()):
            results.awaited = self._tasks[self._indices.delivered] if self._plan.in_order else None
            deployment.wait(results, self._ready, self._describe_wait, self._plan.timeout_s)
            task = self._ready()
        assert task
        return task

    def _ready(self, skip: int = 0) -> Task | None:
        if self._plan.in_order:
            task = self._tasks.get(self._indices.delivered + skip)
            return task if task and task.outcome is not None else None
        finished = self._results.finished if self._results else ()
        return finished[skip] if len(finished) > skip else None

    def ready_after(self, task: Task) -> Task | None:
        return self._ready(skip=1)

    @property
    def delivered(self) -> int:
        return self._indices.delivered + len(self._indices.ahead)

    def commit(self, task: Task) -> None:
        assert self._results
        self._tasks_are_torn, position = True, task.position
        self._indices.skipped += self._left_out.get(position, ())
        self._indices.deliver(position)
        del self._requests[position], self._tasks[position]
        if not self._plan.in_order:
            self._results.finished.popleft()
        later = self._tasks.get(position + _WELL_STOCKED)
        self._results.well_stocked = later is not None and later.outcome is not None
        self._results.take(task)
        self._tasks_are_torn = False

    def take_back(self, task: Task) -> None:
        self._tasks_are_torn = True
        self._indices.take_back(task.position)
        self._requests[task.position] = task.request

    def explain(self, task: Task, error: Exception) -> None:
        if task.position in self._over_limit:
            limit = self._plan.skip_errors
            add_note(
                error, f"Skipping its bad samples would exceed skip_errors={limit} this epoch."
            )

    def _begin(self) -> None:
        indices = self._indices
        if self._saved:
            self._requests = indices.replay(self._saved, self._request)
            self._submitted_until = min(self._requests, default=indices.drawn)
            self._has_begun = True
            self._fill()
            return
        before = indices.samplers.generators.states() if self._may_start_spent else {}
        with indices.first_draws():
            self._has_begun = True
            self._fill()
        if self._may_start_spent and not indices.drawn and not indices.error:
            # The sampler's loaded state still said "at the end". Having said so, it starts over.
            indices.is_torn = True
            indices.samplers.generators.set_states(before)
            indices.exhausted = self._may_start_spent = self._has_begun = False
            indices.start()
            indices.is_torn = False
            self._begin()

    def _fill(self) -> None:
        indices = self._indices
        count = self.delivered
        ahead = min(self._plan.lookahead, _FIRST_LOOKAHEAD + _LOOKAHEAD_GROWTH * count)
        if length := self._plan.length:
            ahead = min(ahead, self._room_in_epoch(count, length))
        if not ahead and count + 1 == indices.length():
            ahead = 1  # To reach the sampler's end, which a checkpoint after this batch must know.
        while indices.is_torn or (not indices.exhausted and indices.drawn <= count + ahead):
            indices.draw(self._request, self._requests)
            if indices.drawn - self._submitted_until >= _DRAWS_PER_SUBMISSION and self._results:
                self._submit()
        if self._submitted_until < indices.drawn:
            self._submit()

    def _room_in_epoch(self, count: int, length: int) -> int:
        """An endless sampler that is drawn too far would shuffle before its `set_epoch` call."""
        indices = self._indices
        if indices.drawn <= length and hasattr(indices.samplers.outermost, "__len__"):
            return length - count  # One more draw finds its end, or shows that it has none.
        return min(length, max(length - 1 - count % length, self._plan.torch_lookahead))

    def _request(self, position: int, indices: Any, places: Sequence[int] | None) -> Payload:
        plan = self._plan
        if places is not None:
            return pack_batch(derive_seed("samples", plan.base_seed, plan.epoch), indices, places)
        return pack_batch(derive_seed(plan.base_seed, plan.epoch, plan.rank, position), indices)

    def _submit(self) -> None:
        plan, drawn = self._plan, self._requests
        positions = [p for p in range(self._submitted_until, self._indices.drawn) if p in drawn]
        if not positions:
            self._submitted_until = self._indices.drawn
            return
        if self._deployment is None:
            # With the position, so that a resumed run's workers get new seeds.
            seed = derive_seed("workers", plan.base_seed, plan.epoch, plan.rank, positions[0])
            deployment = self._deploy(self._probe([drawn[p] for p in positions]), seed)
            deployment.set_prefetch_factor(plan.prefetch_factor)
            self._deployment = deployment
        if self._results is None:
            self._results = self._deployment.result_queue(
                ordered=plan.in_order, hedge=True, retry_errors=True, allocator=self._allocator
            )
        self._tasks_are_torn = True
        tasks = [Task(self._results.queue, position, drawn[position]) for position in positions]
        (self._results.submit_soon if self._tasks else self._results.submit)(tasks)
        self._tasks.update(zip(positions, tasks, strict=True))
        self._submitted_until, self._tasks_are_torn = self._indices.drawn, False

    def _drop_tasks(self) -> None:
        if self._results:
            self._results.close()
        self._results, self._tasks = None, {}
        self._submitted_until, self._tasks_are_torn = self._indices.delivered, False

    def _skip_bad_samples(self, task: Task) -> Task:
        """Returns the task to deliver: this one, or one for its batch's good samples."""
        position, plan = task.position, self._plan
        if not skipping.cause_of(task.outcome) or position in self._left_out or not plan.batched:
            return task
        assert self._deployment
        batch = _batch_in(task.request)
        causes = skipping.find_bad_samples(
            self._deployment, batch, f"batch {position}", plan.timeout_s
        )
        good = skipping.without(batch.indices, causes)
        pending = (self._left_out[p] for p in self._left_out if p in self._requests)
        count = len(self._indices.skipped) + sum(map(len, pending)) + len(causes)
        if count > plan.skip_errors:
            self._over_limit.add(position)
        if count > plan.skip_errors or not causes or not good:
            return task
        left_out = [
            {"position": position, "index": to_plain(list(batch.indices)[row]), "cause": cause}
            for row, cause in causes.items()
        ]
        for each in left_out:
            logger.warning(
                "skipping sample %r of epoch %d: %s", each["index"], plan.epoch, each["cause"]
            )
        places = None if batch.places is None else skipping.without(batch.places, causes)
        self._replace(task, pack_batch(batch.seed, good, places), left_out)
        return self._skip_bad_samples(self._wait())

    def _replace(self, task: Task, request: Payload, left_out: list[dict[str, Any]]) -> None:
        assert self._results
        self._tasks_are_torn, position = True, task.position
        self._requests[position], self._left_out[position] = request, left_out
        if not self._plan.in_order:
            self._results.finished.popleft()
        self._tasks[position] = Task(self._results.queue, position, request)
        self._results.take(task)
        self._results.submit([self._tasks[position]])
        self._tasks_are_torn = False

    def _probe(self, first_requests: list[Payload]) -> requests.Probe:
        step = max(1, len(first_requests) // _PROBED_SAMPLES)
        picked = [_batch_in(request).indices for request in first_requests[::step]]
        keys = [key for indices in picked for key in indices] if self._plan.batched else picked
        keys = keys[:: max(1, len(keys) // _PROBED_SAMPLES)][:_PROBED_SAMPLES]
        # A resumed epoch must load none of the samples that it skips.
        spread = self._saved is None and all(type(key) is int for key in keys)
        return requests.Probe(keys, spread, warm_up=False)

    def _await_probes(self) -> None:
        """Waits for the repeatability check, so that a short epoch still gets its warning."""
        if self._deployment and self._deployment.usable:
            self._deployment.wait_for_probes()

    def describe(self, task: Task) -> str:
        shown = _INDICES.repr(_batch_in(task.request).indices)
        return f"batch {task.position} ({'indices' if self._plan.batched else 'index'} {shown})"

    def _describe_wait(self) -> str:
        assert self._deployment
        task = self._tasks[self._indices.delivered]
        return self.describe(task) + self._deployment.whereabouts(task)

    def close(self) -> None:
        self._drop_tasks()
        self._indices.stop()
        self._deployment, self._requests = None, {}


def _batch_in(request: Payload) -> requests.Batch:
    inline = request.inline()
    batch: requests.Batch = unpack_request(inline.head, inline.buffers)
    return batch


_INDICES = reprlib.Repr()
_INDICES.maxlist = _INDICES.maxtuple = 512
