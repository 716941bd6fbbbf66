"""The way to one Resident, shared by a RemoteModule, its optimizers and its live graphs."""

import threading
import time
from typing import Any

from rpcloader.compute import resident
from rpcloader.compute.process import Process
from rpcloader.compute.resident import Blueprint, Built, Errand
from rpcloader.compute.standin import StandIn
from rpcloader.compute.stats import Cost, Ledger
from rpcloader.trainer.inbox import unpack
from rpcloader.trainer.notices import warn_user
from rpcloader.trainer.pool import WorkerPool
from rpcloader.trainer.transfers import Arrival
from rpcloader.trainer.work import next_number
from rpcloader.wire import requests


class Proxy:
    def __init__(self, pool: WorkerPool, blueprint: Blueprint) -> None:
        self.device = blueprint.device
        self.ledger = Ledger()
        self.process = Process(pool, self.device)
        # For the warning about gradients that nothing uses, which is given once at most.
        self.has_gradients = self.gradients_may_be_used = False
        self._name = "a RemoteModule"
        self._lock = threading.Lock()
        self._deferred: dict[Errand, None] = {}
        # A call that fails may not have reached them, so they go again; the node skips repeats.
        self._unconfirmed: list[tuple[int, Errand]] = []
        try:
            self.built: Built = self._exchange("build", (blueprint,))
        except BaseException:
            self.process.close()
            raise
        self._name = f"the remote {self.built.type_name}"
        self.stand_in = StandIn(self.built.dtype)

    def defer(self, name: str, *args: object) -> None:
        """Rides along with the next call. Takes no lock, so finalizers may use it."""
        self._deferred.pop((name, args), None)
        self._deferred[name, args] = None

    def call(self, name: str, *args: object) -> Any:
        self.process.check()  # Before the lock, which a fork may have copied while it was held.
        with self._lock:
            self._note_changes()
            return self._exchange(name, args)

    def _note_changes(self) -> None:
        for name, args in self.stand_in.changes():
            self.defer(name, *args)
            if name == "zero_grad" and self.has_gradients and not self.gradients_may_be_used:
                self.gradients_may_be_used = True
                warn_user(
                    f"{self._name} is not being trained: its gradients were zeroed unused. A local "
                    "optimizer can't reach its weights. Step module.optimizer(...) as well, or "
                    "freeze it with requires_grad_(False)."
                )

    def _exchange(self, name: str, args: tuple[object, ...]) -> Any:
        started, what = time.perf_counter(), f"{name} of {self._name}"
        for errand in self._deferred.copy():
            self._unconfirmed.append((next_number(), errand))
            self._deferred.pop(errand, None)
        call = requests.Call(resident.serve, (self._unconfirmed, name, args), {})
        request = self.process.pack(call)
        outcome = self.process.wait(self.process.send(request), what)
        result, compute_s = unpack(outcome, what)
        self._unconfirmed.clear()
        assert isinstance(outcome, Arrival)
        link_s = time.perf_counter() - started - compute_s
        self.ledger.add(Cost(name, 1, compute_s, link_s, request.size, outcome.wire_bytes))
        return result
