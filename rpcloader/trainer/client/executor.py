"""Runs the user's functions on whichever worker is free, for `WorkerPool.submit`."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from rpcloader.payload import requests
from rpcloader.payload.pickling import ReferencedCode
from rpcloader.trainer.client import building
from rpcloader.trainer.client.building import CodeForCalls
from rpcloader.trainer.client.calls import Futures
from rpcloader.trainer.client.connections import PoolConnections
from rpcloader.trainer.client.deployment import Deployment
from rpcloader.trainer.scheduling.deployment_spec import DatasetRecords, DeploymentSpec
from rpcloader.trainer.scheduling.records import ReplicaSet


class FunctionRunner:
    """Deploys a dataset-less set of workers, and a new one whenever a call needs more code."""

    def __init__(self, connections: PoolConnections) -> None:
        self._connections = connections
        self._lock = threading.Lock()
        self._records = DatasetRecords()
        self._code = CodeForCalls(connections.options)
        self._current: Futures | None = None
        self._pending: set[Future[Any]] = set()

    def submit(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Future[Any]:
        packed = building.pack_object(requests.Call(fn, args, kwargs, detach_result=True))
        if packed.handles:
            raise TypeError(
                "a RemoteDataset can't be an argument of submit(); use its fetch() or its methods"
            )
        with self._lock:
            futures = self._futures_for(packed.referenced)
        name = getattr(fn, "__qualname__", type(fn).__name__)
        future = futures.submit(packed.snapshot(self._connections.options), f"the call of {name}")
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        return future

    def _futures_for(self, referenced: ReferencedCode) -> Futures:
        """Returns the futures of a deployment with the referenced code, making one if needed."""
        current = self._current
        if (
            self._code.cover(referenced)
            or current is None
            or not current.deployment.usable
            or current.deployment.has_failed
        ):
            # One call per worker: the next goes to whichever comes free, and only running calls
            # are lost with a node.
            replica_set = ReplicaSet(prefetch_factor=1)
            spec = DeploymentSpec(
                self._code.build_steps.steps,
                "while starting workers",
                self._records,
                replica_set=replica_set,
            )
            current = self._current = Futures(Deployment(self._connections, spec), retry=False)
        return current

    def pending(self) -> list[Future[Any]]:
        return list(self._pending.copy())
