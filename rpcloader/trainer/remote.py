"""What is behind a RemoteDataset. Kept apart so that none of its names hide the dataset's own."""

import itertools
from collections import Counter
from concurrent.futures import Future
from typing import Any

import torch

from rpcloader.errors import RpcLoaderError
from rpcloader.trainer import calls, recipe
from rpcloader.trainer.cursor import Cursor
from rpcloader.trainer.deployment import Deployment
from rpcloader.trainer.inbox import unpack
from rpcloader.trainer.job import Job, Lineage
from rpcloader.trainer.notices import warn_user
from rpcloader.trainer.pool import WorkerPool
from rpcloader.trainer.ranks import rank_and_world_size
from rpcloader.trainer.recipe import Recipe
from rpcloader.trainer.scheduler import MAX_CRASHES
from rpcloader.trainer.watch import CopyWatch
from rpcloader.trainer.work import Lane, Loss
from rpcloader.wire import requests
from rpcloader.wire.codec import Packed
from rpcloader.wire.messages import Description
from rpcloader.wire.randomness import derive_seed

_BUILDING = "while building the dataset"
_requests_made = itertools.count()


def request_seed() -> int:
    """Follows torch.manual_seed and a torch worker's seed, without drawing from the generator."""
    return derive_seed(torch.initial_seed(), rank_and_world_size()[0], next(_requests_made))


class Remote:
    def __init__(self, pool: WorkerPool, made_by: Recipe, description: Description) -> None:
        self.pool, self.recipe, self.description = pool, made_by, description
        self.lineage = Lineage()
        self.watch = CopyWatch()
        self.closed = False
        self.changes: Counter[str] = Counter()
        # For an iterable dataset, by process: the count of its passes, and how the last one stands.
        self.passes: dict[int, tuple[int, Cursor]] = {}
        self._deployment: Deployment | None = None
        self._futures: calls.Futures | None = None
        self._method_lane: Lane | None = None
        self._methods: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        self.check_open()
        return Remote, (self.pool, self.recipe, self.description), {"changes": self.changes}

    @classmethod
    def build(cls, pool: WorkerPool, construct: requests.Construct) -> "Remote":
        remote = cls(pool, Recipe(), Description())
        remote.change(construct, _BUILDING)
        return remote

    def twin(self) -> "Remote":
        self.check_open()
        twin = Remote(self.pool, self.recipe, self.description)
        twin.changes = self.changes.copy()
        if self._deployment and self._deployment.usable:
            twin.lineage = self.lineage
            twin.deployment()  # Now, while there is a template to fork it from.
        return twin

    def check_open(self) -> None:
        if self.closed:
            raise RpcLoaderError("this RemoteDataset has been closed; make a new one")

    def deployment(self) -> Deployment:
        self.check_open()
        if self._deployment is None or not self._deployment.usable:
            if self._deployment:
                self.lineage = Lineage()  # After a fork, these are new connections.
            job = Job(self.recipe.steps, _BUILDING, self.lineage)
            job.expected_length = self.description.length
            self._use(Deployment(self.pool.connections, job))
        assert self._deployment
        return self._deployment

    def _use(self, deployment: Deployment | None) -> None:
        self._deployment, self._futures, self._method_lane = deployment, None, None
        self._methods.clear()

    def change_seed(self, name: str, *arguments: object) -> int:
        """New each time, yet the same for set_epoch(3) in a resumed run and on every rank."""
        call = repr((name, [a for a in arguments if isinstance(a, int | float | str)]))
        self.changes[call] += 1
        return derive_seed(call, self.changes[call])

    def change(self, step: object, doing: str) -> None:
        """Leaves the dataset as it was if the step raises."""
        options = self.pool.connections.options
        if self.recipe.steps:
            self.deployment()
        changed = recipe.extend(self.recipe, recipe.draft(step, is_step=True), options)
        deployment = Deployment(self.pool.connections, Job(changed.steps, doing, self.lineage))
        try:
            deployment.wait_until_started()
        except BaseException:
            deployment.close()
            raise
        assert deployment.job.description
        self.recipe, self.description = changed, deployment.job.description
        self._use(deployment)

    def _prepare(self, request: object) -> tuple[Deployment, Packed]:
        self.watch.check_latest()
        deployment = self.deployment()
        deployment.wait_until_started()
        if deployment.job.doubt and isinstance(request, requests.GetItem | requests.GetItems):
            deployment.engine.notices.warn(deployment.job.doubt, topic=f"order {id(self.lineage)}")
            deployment.check()
        return deployment, recipe.draft(request).snapshot(self.pool.connections.options)

    def call(self, request: object, what: str) -> Any:
        return calls.call(*self._prepare(request), what)

    def submit(self, request: object, what: str) -> Future[Any]:
        deployment, packed = self._prepare(request)
        self._futures = self._futures or calls.Futures(deployment, retry=True)
        return self._futures.submit(packed, what)

    def read(self, name: str) -> tuple[bool, Any]:
        """Whether the attribute is a method, and a copy of it if not."""
        if name in self._methods:
            return True, None
        is_method, value = self.call(requests.GetAttribute(name), f"the read of {name!r}")
        if is_method:
            self._methods.add(name)
        else:
            self.watch.add(name, value)
        return is_method, value

    def call_method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        what = f"the call of {name}()"
        if name.startswith("set_"):
            seed = self.change_seed(name, *args, *kwargs.values())
            self.change(requests.CallMethod(name, args, kwargs, seed), f"in {what}")
            self.watch.forget(name.removeprefix("set_"))
            return None
        deployment, packed = self._prepare(requests.CallMethod(name, args, kwargs, request_seed()))
        # In a process of its own, dropped if the method changed it, so that all copies stay equal.
        for _ in range(MAX_CRASHES):
            lane, self._method_lane = self._method_lane or Lane(), None
            try:
                outcome = calls.exchange(deployment, packed, what, lane)
                if isinstance(outcome, Loss):
                    continue
                result, changed = unpack(outcome, what)
                self._method_lane = None if changed else lane
            finally:
                if self._method_lane is not lane:
                    deployment.close_lane(lane)
            if changed:
                warn_user(
                    f"{name}() changed {', '.join(changed)} on one copy of the remote dataset, "
                    f"which was then dropped. To change every copy, use "
                    f"ds.apply(lambda d: d.{name}(...))."
                )
            return result
        return unpack(outcome, what)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            if self._deployment:
                self._deployment.close()
            self._use(None)
            self.watch.check_latest()
