"""Joins the trainer's autograd graph to the one that a forward leaves on the node.

    inputs, placeholder --> _Inputs ------> _Outputs --> outputs
            placeholder --> _Parameters --^

torch doesn't tell a Function whether a backward pass retains the graph, or which leaves it is
for. Three Functions can see both. _Outputs runs first and collects the gradients; the engine then
frees what it saved, unless the graph is retained. _Parameters runs only if the pass is for the
parameters, and before _Inputs, because the engine takes the younger of two ready nodes first.
_Inputs then calls the node.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from rpcloader.compute.on_trainer.proxy import Proxy
from rpcloader.compute.shared import tensor_tree
from rpcloader.compute.shared.call_modes import Modes
from rpcloader.errors import RpcLoaderError
from rpcloader.torch_compat import torch_internals
from rpcloader.trainer.scheduling.records import next_number

_unpack_dual: Callable[[Tensor], Any] = forward_ad.unpack_dual


class _Pass(threading.local):
    """A backward pass in progress. Several threads may each run one through a retained graph."""

    gradients: tuple[Tensor | None, ...] = ()
    into_parameters = False


class _Graph:
    """One forward's graph. The node keeps its half until this is collected, or used up."""

    def __init__(self, proxy: Proxy) -> None:
        self.proxy, self.number = proxy, next_number()
        self.drop = weakref.finalize(self, proxy.defer, "drop_graph", self.number)
        self.saved: Callable[[], _Saved | None] = lambda: None
        self.current = _Pass()


class _Saved:
    """Takes a saved tensor's place, and so stays alive only while the graph is retained."""

    def __init__(self, graph: _Graph) -> None:
        graph.saved = weakref.ref(self)

    def unpack(self) -> Tensor:
        return _joint()


def _joint() -> Tensor:
    # The tensor is on the CPU, so that one thread of the engine runs all three Functions.
    return torch.empty(0, device="cpu")


class _Inputs(torch.autograd.Function):
    """Runs last, and makes the one remote backward call."""

    @staticmethod
    def forward(ctx: Any, graph: _Graph, placeholder: Tensor, *inputs: Tensor) -> Tensor:
        ctx.graph, ctx.count = graph, len(inputs)
        return _joint()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        graph: _Graph = ctx.graph
        gradients, graph.current.gradients = graph.current.gradients, ()
        retain, into_parameters = graph.saved() is not None, graph.current.into_parameters
        try:
            if all(gradient is None for gradient in gradients):
                return (None,) * (2 + int(ctx.count))
            results = graph.proxy.backward(graph.number, gradients, retain, into_parameters)
            return None, None, *results
        finally:
            if not retain:
                graph.drop()


class _Parameters(torch.autograd.Function):
    """Runs only if the pass wants the parameters' gradients, and notes that it does."""

    @staticmethod
    def forward(ctx: Any, graph: _Graph, placeholder: Tensor) -> Tensor:
        ctx.graph = graph
        return _joint()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, None]:
        ctx.graph.current.into_parameters = True
        return None, None


class _Outputs(torch.autograd.Function):
    """Runs first, and collects the outputs' gradients."""

    @staticmethod
    def forward(ctx: Any, graph: _Graph, outputs: list[Tensor], *joints: Tensor) -> Any:
        ctx.graph = graph
        ctx.save_for_backward(joints[0])
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        _ = ctx.saved_tensors  # Raises torch's own error if the graph has been used up.
        if torch.is_grad_enabled():
            raise RpcLoaderError(
                "a RemoteModule can't be differentiated twice, so create_graph=True is refused. "
                "Take the inner gradient inside its forward(), on the node."
            )
        ctx.graph.current.gradients, ctx.graph.current.into_parameters = gradients, False
        return None, None, None, None


def _apply(function: type[torch.autograd.Function], *args: object) -> Any:
    apply: Callable[..., Any] = function.apply
    return apply(*args)


def forward(proxy: Proxy, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tree, inputs = tensor_tree.split((args, kwargs))
    home = next((t.device for t in inputs if not t.is_cpu), torch.device("cpu"))
    if any(_unpack_dual(tensor).tangent is not None for tensor in inputs):
        raise RpcLoaderError(
            "forward-mode differentiation can't pass through a RemoteModule. Use backward(), or "
            "take the derivative on the node, in its forward() or through run()."
        )
    is_trained = proxy.placeholder.parameter.requires_grad and torch.is_grad_enabled()
    if is_trained and torch_internals.ranks_of_running_ddp() > 1:
        raise RpcLoaderError(
            "DistributedDataParallel can't average a RemoteModule's gradients, so each rank would "
            "train other weights. Freeze the module with requires_grad_(False), or keep it local."
        )
    inputs = [tensor.cpu() for tensor in inputs]
    modes = Modes.current(proxy.device.type, home.type)
    graph = _Graph(proxy) if modes.gradients else None
    tree, outputs = proxy.forward(graph.number if graph else None, tree, inputs, modes)
    if graph and (ends := [output for output in outputs if output.requires_grad]):
        attached = iter(_attach(graph, [t for t in inputs if t.requires_grad], ends))
        outputs = [next(attached) if output.requires_grad else output for output in outputs]
    return tensor_tree.join(tree, [output.to(home) for output in outputs])


def _attach(graph: _Graph, inputs: list[Tensor], outputs: list[Tensor]) -> tuple[Tensor, ...]:
    placeholder: Tensor = graph.proxy.placeholder.parameter
    if not placeholder.requires_grad:
        placeholder = _joint().requires_grad_()  # Parts may have been thawed on the node since.
    joints = _apply(_Inputs, graph, placeholder, *inputs), _apply(_Parameters, graph, placeholder)
    with torch.autograd.graph.saved_tensors_hooks(lambda _: _Saved(graph), _Saved.unpack):
        attached: tuple[Tensor, ...] = _apply(_Outputs, graph, outputs, *joints)
    return attached
