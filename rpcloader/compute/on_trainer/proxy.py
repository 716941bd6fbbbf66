"""The way to one HostedModule, shared by a RemoteModule, its optimizers and its live graphs."""

import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from rpcloader.compute.on_node import hosted_module
from rpcloader.compute.on_node.hosted_module import BuiltModule, DeferredCall, ModuleDefinition
from rpcloader.compute.on_trainer.module_process import ModuleProcess
from rpcloader.compute.on_trainer.placeholder_parameter import PlaceholderParameter
from rpcloader.compute.on_trainer.stats import CallRecorder, Cost
from rpcloader.compute.shared import call_modes
from rpcloader.errors import RpcLoaderError, warn_user
from rpcloader.payload import requests
from rpcloader.trainer.client.pool import WorkerPool
from rpcloader.trainer.client.result_queue import unpack
from rpcloader.trainer.scheduling.records import ReceivedResult, next_number

# By the id of their placeholders, which they keep alive.
_proxies: "weakref.WeakValueDictionary[int, Proxy]" = weakref.WeakValueDictionary()


def proxies_among(parameters: Iterable[Tensor]) -> list["Proxy"]:
    return [proxy for parameter in parameters if (proxy := _proxies.get(id(parameter)))]


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Hides it from torch.compile. As a decorator, that would cost everyone a slow import."""
    disable: Callable[..., Callable[..., Any]] = torch.compiler.disable
    return disable(function) if torch.compiler.is_compiling() else function


class Proxy:
    """Makes one call at a time. Calls that need no answer are deferred, and go with the next."""

    def __init__(self, pool: WorkerPool, definition: ModuleDefinition) -> None:
        self.device = definition.device
        self.recorder = CallRecorder()
        self.process = ModuleProcess(pool, self.device)
        # For the two warnings about gradients that are zeroed unused, each given once at most.
        self.gradients_may_be_used = False
        self._awaiting_step = self._zeroed_unused = self._warned_of_empty_step = False
        self._name = "a RemoteModule"
        self._lock, self._in_call = threading.RLock(), False
        self._deferred: dict[DeferredCall, None] = {}
        # A call that fails may not have reached them, so they go again; the node skips repeats.
        self._unconfirmed: list[tuple[int, DeferredCall]] = []
        try:
            self.built: BuiltModule = self._exchange("build", (definition,))
        except BaseException:
            self.process.close()
            raise
        self._name = f"the remote {self.built.type_name}"
        self.placeholder = PlaceholderParameter(self.built.dtype, not self.built.frozen)
        _proxies[id(self.placeholder.parameter)] = self

    def defer(self, name: str, *args: object) -> None:
        """Rides along with the next call. Takes no lock, so finalizers may use it."""
        self._deferred.pop((name, args), None)
        self._deferred[name, args] = None

    def call(self, name: str, *args: object) -> Any:
        return untraced(self._in_turn)(self._exchange, name, args)

    def forward(self, *args: object) -> Any:
        return self._in_turn(self._forward, args)

    def backward(self, *args: object) -> Any:
        gradients, self._awaiting_step = self.call("backward", *args)
        self._zeroed_unused = False
        return gradients

    def note_step(self) -> None:
        """After each step, as only a call notices that the placeholder was zeroed."""
        self._awaiting_step = False
        if self._zeroed_unused and not self._warned_of_empty_step:
            self._warned_of_empty_step = True
            warn_user(
                f"{self._name} is not being trained: its gradients were zeroed before its step. "
                "The zero_grad() of a parent, or of a local optimizer made from the parent's "
                "parameters(), zeroes them too. Step every optimizer before zeroing any."
            )

    def _in_turn(self, work: Callable[..., Any], *args: object) -> Any:
        self.process.check()  # Before the lock, which a fork may have copied while it was held.
        with self._lock:
            if self._in_call:
                raise RpcLoaderError(
                    f"{self._name} was used while this thread is in another call to it, as from a "
                    "signal handler. Set a flag there, and act on it between two steps."
                )
            try:
                self._in_call = True
                self._note_changes()
                return work(*args)
            finally:
                self._in_call = False

    def _forward(self, args: tuple[object, ...]) -> Any:
        result, drew = self._exchange("forward", (call_modes.peek_seed(), *args))
        if drew:
            call_modes.spend_seed()
        return result

    def _note_changes(self) -> None:
        for name, args in self.placeholder.changes():
            self.defer(name, *args)
            if name == "zero_grad" and self._awaiting_step:
                self._awaiting_step, self._zeroed_unused = False, True
                if not self.gradients_may_be_used:
                    self.gradients_may_be_used = True
                    warn_user(
                        f"{self._name} is not being trained: its gradients were zeroed unused. A "
                        "local optimizer can't reach its weights. Step module.optimizer(...) as "
                        "well, or freeze it with requires_grad_(False)."
                    )

    def _exchange(self, name: str, args: tuple[object, ...]) -> Any:
        started, what = time.perf_counter(), f"{name} of {self._name}"
        for deferred in self._deferred.copy():
            self._unconfirmed.append((next_number(), deferred))
            self._deferred.pop(deferred, None)
        arguments = self._unconfirmed, name, args
        call = requests.Call(hosted_module.serve, arguments, {}, detach_result=name == "run")
        request = self.process.pack(call)
        outcome = self.process.exchange(request, what)
        result = unpack(outcome, what)
        self._unconfirmed.clear()
        assert isinstance(outcome, ReceivedResult)
        compute_s = outcome.timing.call_s
        link_s = time.perf_counter() - started - compute_s
        self.recorder.add(Cost(name, 1, compute_s, link_s, request.size, outcome.wire_bytes))
        return result
