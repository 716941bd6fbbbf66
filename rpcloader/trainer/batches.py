"""An epoch over a map-style dataset: draws ahead, and hands out batches in their order."""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rpcloader.trainer import seating
from rpcloader.trainer.deployment import Deployment
from rpcloader.trainer.inbox import Inbox
from rpcloader.trainer.sampling import Draws
from rpcloader.trainer.work import Task
from rpcloader.wire import requests
from rpcloader.wire.buffers import Allocator
from rpcloader.wire.codec import Packed, pack_batch, unpack_request
from rpcloader.wire.lengths import length_of
from rpcloader.wire.randomness import derive_seed

# How far the sampler runs ahead depends on the position alone, so that the order of its draws
# among the trainer's own is the same on any pool. It ramps up to keep the first batch prompt.
_FIRST_LOOKAHEAD = 128
_LOOKAHEAD_GROWTH = 2
MAX_LOOKAHEAD = 2048
_DRAWS_PER_SUBMISSION = 8
_PROBED_SAMPLES = 6
_WELL_STOCKED = 16


@dataclass(frozen=True)
class BatchPlan:
    base_seed: int
    epoch: int
    rank: int
    batched: bool
    lookahead: int
    prefetch_factor: int | None
    in_order: bool
    timeout_s: float


class BatchEpoch:
    def __init__(
        self,
        deploy: Callable[[requests.Probe], Deployment],
        draws: Draws,
        plan: BatchPlan,
        allocator: Allocator | None,
        saved: dict[str, Any] | None = None,
        may_start_spent: bool = False,
    ) -> None:
        self.inbox: Inbox | None = None
        self.saved = saved
        self._deploy, self._draws, self._plan, self._allocator = deploy, draws, plan, allocator
        self._is_resumed, self._may_start_spent = saved is not None, may_start_spent
        self._deployment: Deployment | None = None
        self._unsubmitted: list[tuple[int, Packed]] = []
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
        deployment, inbox = self._deployment, self.inbox
        assert deployment and inbox
        deployment.wait_until_started(self._plan.timeout_s)
        deployment.check()
        if task := self.next_if_ready():
            return task
        inbox.awaited = self._tasks[self._draws.delivered] if self._plan.in_order else None
        deployment.wait(inbox, self.next_if_ready, self._describe_wait, self._plan.timeout_s)
        return self.next_if_ready()

    def next_if_ready(self) -> Task | None:
        if self._plan.in_order:
            task = self._tasks.get(self._draws.delivered)
            return task if task and task.outcome is not None else None
        return self.inbox.finished[0] if self.inbox and self.inbox.finished else None

    def commit(self, task: Task) -> None:
        assert self.inbox
        self._draws.deliver(task.position)
        del self._tasks[task.position]
        if not self._plan.in_order:
            self.inbox.finished.popleft()
        later = self._tasks.get(task.position + _WELL_STOCKED)
        self.inbox.well_stocked = later is not None and later.outcome is not None
        self.inbox.take(task)

    def _begin(self) -> None:
        draws = self._draws
        if self.saved:
            self._unsubmitted = draws.replay(self.saved, self._request)
            self.saved, self.has_begun = None, True
            self._fill()
            return
        self.has_begun = True
        before = draws.samplers.generators.states() if self._may_start_spent else {}
        with draws.first_draws():
            self._fill()
        if self._may_start_spent and not draws.drawn and not self._sampler_error:
            # The sampler's loaded state still said "at the end". Having said so, it starts over.
            draws.samplers.generators.set_states(before)
            draws.exhausted = self._may_start_spent = False
            draws.start()
            self._begin()

    def _fill(self) -> None:
        draws = self._draws
        count = draws.delivered + len(draws.ahead)
        ahead = min(self._plan.lookahead, _FIRST_LOOKAHEAD + _LOOKAHEAD_GROWTH * count)
        if not ahead and count + 1 == length_of(draws.samplers.outermost):
            ahead = 1  # To reach the sampler's end, which a checkpoint after this batch must know.
        while not draws.exhausted and draws.drawn <= count + ahead:
            try:
                self._unsubmitted.append(draws.draw(self._request))
            except StopIteration:
                break
            except Exception as error:
                self._sampler_error = error  # Raised once the batches before it are out.
                break
            if len(self._unsubmitted) >= _DRAWS_PER_SUBMISSION and self.inbox:
                self._submit()
        if self._unsubmitted:
            self._submit()

    def _request(self, position: int, indices: Any) -> Packed:
        plan = self._plan
        return pack_batch(derive_seed(plan.base_seed, plan.epoch, plan.rank, position), indices)

    def _submit(self) -> None:
        plan = self._plan
        if self.inbox is None:
            deployment = self._deployment = self._deploy(self._probe())
            crew = deployment.job.crew
            deployment.engine.post(seating.set_prefetch_factor, crew, plan.prefetch_factor)
            self.inbox = deployment.inbox(
                ordered=plan.in_order, hedge=True, allocator=self._allocator
            )
        tasks = [Task(self.inbox.flow, *drawn) for drawn in self._unsubmitted]
        (self.inbox.submit_soon if self._tasks else self.inbox.submit)(tasks)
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
        """Or a short run would end before hearing that it isn't repeatable."""
        if self._deployment and self._deployment.usable:
            self._deployment.wait_for_probes()

    def describe(self, task: Task) -> str:
        shown = _INDICES.repr(_indices_in(task.request))
        return f"batch {task.position} ({'indices' if self._plan.batched else 'index'} {shown})"

    def _describe_wait(self) -> str:
        task = self._tasks[self._draws.delivered]
        nodes = " and ".join(str(attempt.seat.node) for attempt in list(task.attempts))
        return self.describe(task) + (f" on {nodes}" if nodes else "")

    def close(self) -> None:
        if self.inbox:
            self.inbox.close()
        self._draws.stop()
        self._deployment, self._tasks = None, {}


def _indices_in(request: Packed) -> Any:
    parcel = request.parcel()
    return unpack_request(parcel.head, parcel.buffers).indices


_INDICES = reprlib.Repr()
_INDICES.maxlist = _INDICES.maxtuple = 512
