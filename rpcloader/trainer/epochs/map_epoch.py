"""An epoch over a map-style dataset: draws ahead, and hands out batches in their order."""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rpcloader.payload import requests
from rpcloader.payload.allocators import Allocator
from rpcloader.payload.pickling import Payload, pack_batch, unpack_request
from rpcloader.torch_compat.lengths import length_of
from rpcloader.torch_compat.seeding import derive_seed
from rpcloader.trainer.client.deployment import Deployment
from rpcloader.trainer.client.result_queue import ResultQueue
from rpcloader.trainer.epochs.sampling import EpochIndices
from rpcloader.trainer.scheduling.records import Task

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


class MapEpoch:
    """Keeps tasks in flight for the batches ahead, and gives each position out once.

    A batch counts as delivered only at `commit`, so a wait that is broken off loses nothing.
    """

    def __init__(
        self,
        deploy: Callable[[requests.Probe, int], Deployment],
        sampled: EpochIndices,
        plan: MapPlan,
        allocator: Allocator | None,
        saved: dict[str, Any] | None = None,
        may_start_spent: bool = False,
    ) -> None:
        self.results: ResultQueue | None = None
        self.saved = saved
        self._deploy, self._indices, self._plan, self._allocator = (
            deploy,
            sampled,
            plan,
            allocator,
        )
        self._is_resumed, self._may_start_spent = saved is not None, may_start_spent
        self._deployment: Deployment | None = None
        self._unsubmitted: list[tuple[int, Payload]] = []
        self._tasks: dict[int, Task] = {}
        self._sampler_error: Exception | None = None
        self.has_begun = False

    def next_ready(self) -> Task | None:
        """Waits for the next batch. None at the epoch's end."""
        if self.has_begun:
            self._fill()
        else:
            self._begin()
        if not self._tasks:
            error, self._sampler_error = self._sampler_error, None
            if error:
                raise error
            self._await_probes()
            return None
        deployment, results = self._deployment, self.results
        assert deployment and results
        deployment.wait_until_started(self._plan.timeout_s)
        deployment.check()
        if task := self.next_if_ready():
            return task
        results.awaited = self._tasks[self._indices.delivered] if self._plan.in_order else None
        deployment.wait(results, self.next_if_ready, self._describe_wait, self._plan.timeout_s)
        return self.next_if_ready()

    def next_if_ready(self) -> Task | None:
        if self._plan.in_order:
            task = self._tasks.get(self._indices.delivered)
            return task if task and task.outcome is not None else None
        return self.results.finished[0] if self.results and self.results.finished else None

    def commit(self, task: Task) -> None:
        assert self.results
        self._indices.deliver(task.position)
        del self._tasks[task.position]
        if not self._plan.in_order:
            self.results.finished.popleft()
        later = self._tasks.get(task.position + _WELL_STOCKED)
        self.results.well_stocked = later is not None and later.outcome is not None
        self.results.take(task)

    def _begin(self) -> None:
        sampled = self._indices
        if self.saved:
            self._unsubmitted = sampled.replay(self.saved, self._request)
            self.saved, self.has_begun = None, True
            self._fill()
            return
        self.has_begun = True
        before = sampled.samplers.generators.states() if self._may_start_spent else {}
        with sampled.first_draws():
            self._fill()
        if self._may_start_spent and not sampled.drawn and not self._sampler_error:
            # The sampler's loaded state still said "at the end". Having said so, it starts over.
            sampled.samplers.generators.set_states(before)
            sampled.exhausted = self._may_start_spent = False
            sampled.start()
            self._begin()

    def _fill(self) -> None:
        sampled = self._indices
        count = sampled.delivered + len(sampled.ahead)
        ahead = min(self._plan.lookahead, _FIRST_LOOKAHEAD + _LOOKAHEAD_GROWTH * count)
        if not ahead and count + 1 == length_of(sampled.samplers.outermost):
            ahead = 1  # To reach the sampler's end, which a checkpoint after this batch must know.
        while not sampled.exhausted and sampled.drawn <= count + ahead:
            try:
                self._unsubmitted.append(sampled.draw(self._request))
            except StopIteration:
                break
            except Exception as error:
                self._sampler_error = error  # Raised once the batches before it are out.
                break
            if len(self._unsubmitted) >= _DRAWS_PER_SUBMISSION and self.results:
                self._submit()
        if self._unsubmitted:
            self._submit()

    def _request(self, position: int, indices: Any) -> Payload:
        plan = self._plan
        return pack_batch(derive_seed(plan.base_seed, plan.epoch, plan.rank, position), indices)

    def _submit(self) -> None:
        plan = self._plan
        if self.results is None:
            first = self._unsubmitted[0][0]  # So that a resumed run's workers get new seeds.
            seed = derive_seed("workers", plan.base_seed, plan.epoch, plan.rank, first)
            deployment = self._deployment = self._deploy(self._probe(), seed)
            deployment.set_prefetch_factor(plan.prefetch_factor)
            self.results = deployment.result_queue(
                ordered=plan.in_order, hedge=True, allocator=self._allocator
            )
        tasks = [Task(self.results.queue, *drawn) for drawn in self._unsubmitted]
        (self.results.submit_soon if self._tasks else self.results.submit)(tasks)
        self._tasks.update((task.position, task) for task in tasks)
        self._unsubmitted = []

    def _probe(self) -> requests.Probe:
        step = max(1, len(self._unsubmitted) // _PROBED_SAMPLES)
        picked = [_indices_in(request) for _, request in self._unsubmitted[::step]]
        keys = [key for indices in picked for key in indices] if self._plan.batched else picked
        keys = keys[:: max(1, len(keys) // _PROBED_SAMPLES)][:_PROBED_SAMPLES]
        # A resumed epoch must load none of the samples that it skips.
        spread = not self._is_resumed and all(type(key) is int for key in keys)
        return requests.Probe(keys, spread, warm_up=False)

    def _await_probes(self) -> None:
        """Waits for the repeatability check, so that a short epoch still gets its warning."""
        if self._deployment and self._deployment.usable:
            self._deployment.wait_for_probes()

    def describe(self, task: Task) -> str:
        shown = _INDICES.repr(_indices_in(task.request))
        return f"batch {task.position} ({'indices' if self._plan.batched else 'index'} {shown})"

    def _describe_wait(self) -> str:
        assert self._deployment
        task = self._tasks[self._indices.delivered]
        return self.describe(task) + self._deployment.whereabouts(task)

    def close(self) -> None:
        if self.results:
            self.results.close()
        self._indices.stop()
        self._deployment, self._tasks = None, {}


def _indices_in(request: Payload) -> Any:
    inline = request.inline()
    return unpack_request(inline.head, inline.buffers).indices


_INDICES = reprlib.Repr()
_INDICES.maxlist = _INDICES.maxtuple = 512
