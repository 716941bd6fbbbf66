"""Runs plain functions on whichever worker is free, for `WorkerPool.submit`."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from rpcloader.trainer import recipe
from rpcloader.trainer.calls import Futures
from rpcloader.trainer.connections import Connections
from rpcloader.trainer.deployment import Deployment
from rpcloader.trainer.job import Job, Lineage
from rpcloader.trainer.recipe import CodeForCalls
from rpcloader.trainer.work import Crew
from rpcloader.wire import requests
from rpcloader.wire.codec import Mentions


class FunctionRunner:
    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._lock = threading.Lock()
        self._lineage = Lineage()
        self._code = CodeForCalls(connections.options)
        self._current: Futures | None = None
        self._pending: set[Future[Any]] = set()

    def submit(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Future[Any]:
        draft = recipe.draft(requests.Call(fn, args, kwargs, detach_result=True))
        if draft.handles:
            raise TypeError(
                "a RemoteDataset can't be an argument of submit(); use its fetch() or its methods"
            )
        with self._lock:
            futures = self._futures_for(draft.mentions)
        name = getattr(fn, "__qualname__", type(fn).__name__)
        future = futures.submit(draft.snapshot(self._connections.options), f"the call of {name}")
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        return future

    def _futures_for(self, mentions: Mentions) -> Futures:
        """Workers that have all the code which this process might refer to by now."""
        current = self._current
        if (
            self._code.cover(mentions)
            or current is None
            or not current.deployment.usable
            or current.deployment.job.problem
        ):
            # One call per worker: the next goes to whichever comes free, and only running calls
            # are lost with a node.
            crew = Crew(prefetch_factor=1)
            job = Job(self._code.recipe.steps, "while starting workers", self._lineage, crew=crew)
            current = self._current = Futures(Deployment(self._connections, job), retry=False)
        return current

    def pending(self) -> list[Future[Any]]:
        return list(self._pending.copy())
