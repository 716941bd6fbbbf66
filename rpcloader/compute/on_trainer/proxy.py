"""The way to one HostedModule, shared by a RemoteModule, its optimizers and its live graphs."""

import functools
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from rpcloader.compute.on_node import hosted_module
from rpcloader.compute.on_node.hosted_module import BuiltModule, DeferredCall, ModuleDefinition
from rpcloader.compute.on_trainer.module_process import ModuleProcess
from rpcloader.compute.on_trainer.placeholder import PlaceholderParameter
from rpcloader.compute.on_trainer.stats import CallRecorder, Cost
from rpcloader.compute.shared import call_modes
from rpcloader.errors import RpcLoaderError
from rpcloader.payload import requests
from rpcloader.torch_compat import torch_internals
from rpcloader.trainer.client.pool import WorkerPool
from rpcloader.trainer.client.result_queue import unpack
from rpcloader.trainer.scheduling.records import ReceivedResult, next_number

# These methods of HostedModule may change the remote weights.
_WRITING_CALLS = frozenset({"step", "load_state_dict", "run", "apply"})

# The live proxies, by the ids of their placeholders. A proxy keeps its placeholder alive.
_proxies: "weakref.WeakValueDictionary[int, Proxy]" = weakref.WeakValueDictionary()


@functools.cache
def _watch_local_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_local_step)
    register_optimizer_step_post_hook(_after_local_step)


def _held_by(optimizer: torch.optim.Optimizer) -> list["Proxy"]:
    held = {id(p) for group in optimizer.param_groups for p in group["params"]} if _proxies else ()
    return [proxy for placeholder, proxy in list(_proxies.items()) if placeholder in held]


def _before_local_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    for proxy in _held_by(optimizer):
        proxy.placeholder.before_local_step(optimizer)


def _after_local_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    proxies = _held_by(optimizer)
    for proxy in proxies:
        proxy.placeholder.after_local_step()
    for proxy in proxies:
        proxy.note_local_step()


def _originals(definition: ModuleDefinition) -> list[Tensor]:
    """The trainer's parameters of which the node gets copies."""
    given = [definition.module, *definition.args, *definition.kwargs.values()]
    inside = (
        weight for part in given if isinstance(part, nn.Module) for weight in part.parameters()
    )
    return [*inside, *(part for part in given if isinstance(part, nn.Parameter))]


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Hides a function from torch.compile. torch's decorator would cost everyone a slow import."""
    disable: Callable[..., Callable[..., Any]] = torch.compiler.disable
    return disable(function) if torch.compiler.is_compiling() else function


class Proxy:
    """Makes one call at a time. Calls that need no answer are deferred, and go with the next."""

    def __init__(self, pool: WorkerPool, definition: ModuleDefinition) -> None:
        self.device = definition.device
        self.recorder = CallRecorder()
        self.process = ModuleProcess(pool, self.device)
        # Whether the user has made a remote optimizer or called `run`, and so can train the module.
        self.can_be_trained = False
        # Whether the node has gradients that nothing has used, and whether a local optimizer that
        # holds the placeholder has stepped since they were computed.
        self._awaiting_step = self._passed_over = False
        self._name = "a RemoteModule"
        self._lock, self._in_call = threading.RLock(), False
        self._deferred: dict[DeferredCall, None] = {}
        # The deferred calls that went with a call which failed. They go again, in case the node
        # never ran them, and the node skips repeats.
        self._unconfirmed: list[tuple[int, DeferredCall]] = []
        try:
            self.built: BuiltModule = self._exchange("build", (definition,))
        except BaseException:
            self.process.close()
            raise
        self._name = f"the remote {self.built.type_name}"
        self.placeholder = PlaceholderParameter(self.built.dtype, not self.built.frozen, self.call)
        # A gradient that reaches both this module and one of these shows a tied weight.
        originals = _originals(definition)
        self._other_copies = [weakref.ref(weight) for weight in originals]
        for other in list(_proxies.values()):
            alive = {id(reference()) for reference in other._other_copies}
            if alive & set(map(id, originals)):
                self._other_copies.append(weakref.ref(other.placeholder.parameter))
        _watch_local_optimizers()
        _proxies[id(self.placeholder.parameter)] = self

    def defer(self, name: str, *args: object) -> None:
        """Sends a call along with the next one. This takes no lock, so finalizers may use it."""
        self._deferred.pop((name, args), None)
        self._deferred[name, args] = None

    def call(self, name: str, *args: object) -> Any:
        return untraced(self._in_turn)(self._exchange, name, args)

    def forward(self, *args: object) -> Any:
        return self._in_turn(self._forward, args)

    def backward(
        self, graph: int, gradients: object, retain: bool, into_parameters: bool
    ) -> list[Tensor | None]:
        if into_parameters and self.placeholder.parameter.requires_grad:
            self._refuse_tied_weights()
        results, has_gradients = self.call("backward", graph, gradients, retain, into_parameters)
        self._awaiting_step |= has_gradients
        return list(results)

    def _refuse_tied_weights(self) -> None:
        weights = (reference() for reference in self._other_copies)
        trained = (weight for weight in weights if weight is not None and weight.requires_grad)
        if any(map(torch_internals.is_in_this_backward, trained)):
            raise RpcLoaderError(
                f"{self._name} has a copy of a weight that this backward pass also trains "
                "elsewhere, so the two would drift apart. Keep layers that share a weight on one "
                "side. If they are meant to be separate, give RemoteModule a copy.deepcopy()."
            )

    def note_use(self) -> None:
        """Records that a remote step or a `run` has had the chance to use the gradients."""
        self._awaiting_step = self._passed_over = False

    def note_local_step(self) -> None:
        self._passed_over = self._awaiting_step
        if self._passed_over and not self.can_be_trained:
            raise self._untrained("a local optimizer can't reach its weights")

    def _untrained(self, cause: str) -> RpcLoaderError:
        return RpcLoaderError(
            f"{self._name} is not being trained: {cause}. Step module.optimizer(...) as well, "
            "before any zero_grad(), since a parent's or a local optimizer's zeroes the remote "
            "gradients too. If it is not meant to learn, freeze it with requires_grad_(False)."
        )

    def _in_turn(self, work: Callable[..., Any], *args: object) -> Any:
        self.process.check()  # This comes first, as a fork may have copied the lock while held.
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
        changes = list(self.placeholder.changes())
        for name, args in changes:
            self.defer(name, *args)
        if self._awaiting_step and "zero_grad" in dict(changes):
            # With no step at all, a program may be throwing gradients away on purpose.
            is_lost = self._passed_over or not self.can_be_trained
            self.note_use()
            if is_lost:
                raise self._untrained("its gradients were zeroed before any step had used them")

    def _exchange(self, name: str, args: tuple[object, ...]) -> Any:
        started, what = time.perf_counter(), f"{name} of {self._name}"
        if name in _WRITING_CALLS:
            self.placeholder.renew_values()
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
