"""The node's half of a RemoteModule, which has a process to itself."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rpcloader.compute.on_node.stepping import GroupOptions, Stepper
from rpcloader.compute.shared import tensor_tree
from rpcloader.compute.shared.call_modes import Modes, Seeded
from rpcloader.compute.shared.tensor_tree import TensorTree
from rpcloader.errors import RpcLoaderError
from rpcloader.net.messages import InlinePayload
from rpcloader.payload import exceptions
from rpcloader.payload.pickling import unpack_request
from rpcloader.torch_compat import seeding, torch_internals
from rpcloader.torch_compat.generators import restorer_of
from rpcloader.torch_compat.gpu_generators import gpu_generators
from rpcloader.usercode.restore import environment

# The name of one of HostedModule's methods, and its arguments.
DeferredCall = tuple[str, tuple[Any, ...]]
Selector = Callable[[nn.Module], Any]


class ModuleDefinition(NamedTuple):
    """All that the node needs to build the module as the trainer would have."""

    module: nn.Module | Callable[..., nn.Module]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    device: torch.device
    default_dtype: torch.dtype
    # The trainer's generators, for the factory to draw from, and a seed for all later draws.
    generators: dict[str, Any]
    seed: int


class BuiltModule(NamedTuple):
    type_name: str
    training: bool
    frozen: bool
    dtype: torch.dtype
    generators: dict[str, Any]
    # The names of its attributes, weights and layers, apart from those that every module has.
    attributes: frozenset[str]


class _KeptGraph(NamedTuple):
    """The inputs and outputs of one forward that require grad."""

    inputs: list[Tensor]
    outputs: list[Tensor]


class _NotLeaf(torch.autograd.Function):
    """Wraps an input, so that the module may change it in place like a local layer's output."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, graph: int) -> Tensor:
        ctx.graph = graph
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if ctx.graph != here.current_graph:
            raise RpcLoaderError(
                "this backward pass goes through a tensor that the module kept from another call, "
                "so its gradient can't reach that call's inputs. Return the tensor from forward() "
                "and pass it back in where it is needed, or detach it."
            )
        return gradient, None


_not_leaf: Callable[[Tensor, int], Tensor] = _NotLeaf.apply


def _split_result(result: object) -> tuple[TensorTree, list[Tensor]]:
    try:
        return tensor_tree.split(result)
    except Exception as error:
        exceptions.blame_result(error, result, tensor_tree.split)
        raise


def _as_number(value: object) -> object:
    return value.item() if isinstance(value, Tensor) else value


def _give_autograd_a_context(device: torch.device) -> None:
    """Runs a kernel on autograd's thread, because cuBLAS warns if it is the first to run there."""
    with torch.enable_grad():  # Importing a user's module may have turned gradients off.
        (2 * torch.ones((), device=device, requires_grad=True)).backward()  # type: ignore[no-untyped-call]


class HostedModule:
    """The real module and what belongs to it. The trainer calls its methods by name."""

    def __init__(self) -> None:
        self.module = nn.Module()
        self.device = torch.device("cpu")
        self.graphs: dict[int, _KeptGraph] = {}
        self.steppers: dict[int, Stepper] = {}
        self.last_deferred = self.seed = 0
        # The number of the graph that the call in progress builds or differentiates.
        self.current_graph: int | None = None

    # The module

    def build(self, plan: ModuleDefinition) -> BuiltModule:
        self.device, self.seed = plan.device, plan.seed
        if plan.device.type == "cuda":
            if plan.device.index is not None:
                torch.cuda.set_device(plan.device)
            _give_autograd_a_context(plan.device)
        torch.set_default_dtype(plan.default_dtype)
        torch.manual_seed(plan.seed)  # This seeds the device's own generator.
        seeding.set_global_states(plan.generators)
        made: object = plan.module
        if not isinstance(made, nn.Module):
            made = plan.module(*plan.args, **plan.kwargs)
        if not isinstance(made, nn.Module):
            name = getattr(plan.module, "__name__", plan.module)
            raise TypeError(f"{name} returned a {type(made).__name__}, not an nn.Module")
        generators = seeding.cpu_states()
        # The trainer goes on from those states, so later draws here need another seed. A GPU's
        # generator is left alone: seeding it again would repeat the factory's draws.
        restore_gpus = restorer_of(gpu_generators)
        seeding.seed_all(plan.seed)
        restore_gpus()
        self.module = made
        made.to(plan.device)
        floats = (weight.dtype for weight in made.parameters() if weight.is_floating_point())
        dtype = next(floats, plan.default_dtype)
        frozen = {weight.requires_grad for weight in made.parameters()} == {False}
        attributes = frozenset(dir(made)).difference(dir(nn.Module()))
        return BuiltModule(
            type(made).__name__, made.training, frozen, dtype, generators, attributes
        )

    def run(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], modes: Modes
    ) -> Any:
        with modes.applied(self.device):
            return fn(self.module, *args, **kwargs)

    def apply(self, fn: Callable[[nn.Module], None], modes: Modes) -> None:
        with modes.applied(self.device):
            self.module.apply(fn)

    def train(self, mode: bool) -> None:
        self.module.train(mode)

    def requires_grad(self, required: bool) -> None:
        self.module.requires_grad_(required)

    def convert(self, dtype: torch.dtype) -> None:
        self.module.to(dtype)

    def state_dict(self) -> dict[str, Any]:
        return self.module.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> tuple[list[str], list[str], list[str]]:
        """Returns missing keys, unexpected keys and errors, which the trainer's torch reports."""
        try:
            missing, unexpected = self.module.load_state_dict(state, strict=False)
        except RuntimeError as error:
            return [], [], [str(error)]
        return missing, unexpected, []

    # Autograd

    def forward(
        self, seed: int, graph: int | None, tree: TensorTree, tensors: list[Tensor], modes: Modes
    ) -> tuple[tuple[TensorTree, list[Tensor]], bool]:
        """Returns the outputs, and whether the module drew random numbers.

        `graph` is the number to keep the autograd graph under, or None if gradients are off.
        """
        self.current_graph = graph
        leaves, inputs = [], []
        for tensor in tensors:
            placed = tensor.detach().to(self.device)
            if graph is not None and tensor.requires_grad:
                leaves.append(placed.requires_grad_())
                placed = _not_leaf(placed, graph)
            inputs.append(placed)
        args, kwargs = tensor_tree.join(tree, inputs)
        with modes.applied(self.device), Seeded(self.device, self.seed ^ seed) as seeded:
            tree, outputs = _split_result(self.module(*args, **kwargs))
        if graph is not None and (ends := [end for end in outputs if end.requires_grad]):
            self.graphs[graph] = _KeptGraph(leaves, ends)
        return (tree, outputs), seeded.drew

    def backward(
        self, graph: int, gradients: list[Tensor | None], retain: bool, into_parameters: bool
    ) -> tuple[list[Tensor | None], bool]:
        """Returns the inputs' gradients, and whether the pass has left any for the parameters."""
        self.current_graph = graph
        inputs, outputs = self.graphs[graph] if retain else self.graphs.pop(graph)
        for leaf in inputs:
            leaf.grad = None
        used = [(end, g) for end, g in zip(outputs, gradients, strict=True) if g is not None]
        torch.autograd.backward(
            [end for end, _ in used],
            [gradient.to(end.device) for end, gradient in used],
            retain_graph=retain,
            inputs=None if into_parameters else inputs,
        )
        return [leaf.grad for leaf in inputs], into_parameters and bool(self._gradients())

    def drop_graph(self, graph: int) -> None:
        self.graphs.pop(graph, None)

    def zero_grad(self, set_to_none: bool) -> None:
        self.module.zero_grad(set_to_none)

    def grad_norm(self, norm_type: float) -> Tensor:
        total: Tensor = nn.utils.get_total_norm(self._gradients(), norm_type)
        return total

    def change_gradients(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Calls an in-place method on each gradient. A tensor argument must have one element."""
        args = tuple(map(_as_number, args))
        kwargs = {name: _as_number(value) for name, value in kwargs.items()}
        for gradient in self._gradients():
            getattr(gradient, method)(*args, **kwargs)

    def _gradients(self) -> list[Tensor]:
        return [weight.grad for weight in self.module.parameters() if weight.grad is not None]

    # Optimizers

    def add_optimizer(
        self,
        number: int,
        factory: Callable[..., torch.optim.Optimizer],
        select: Selector | None,
        options: GroupOptions,
    ) -> tuple[GroupOptions, list[GroupOptions]]:
        weights: Iterable[Any] = select(self.module) if select else self.module.parameters()
        stepper = self.steppers[number] = Stepper(factory(weights, **options), self.device)
        return stepper.optimizer.defaults, stepper.options()

    def add_param_group(self, number: int, select: Selector, options: GroupOptions) -> GroupOptions:
        stepper = self.steppers[number]
        stepper.optimizer.add_param_group({**options, "params": select(self.module)})
        return stepper.options()[-1]

    def step(
        self, number: int, groups: list[GroupOptions], closure: bool
    ) -> tuple[bool, list[GroupOptions]]:
        """Returns whether the step waits for a loss, and the options, which a step may change."""
        stepper = self.steppers[number]
        stepper.set_options(groups)
        if closure:
            return stepper.begin(), stepper.options()
        stepper.optimizer.step()
        return False, stepper.options()

    def resume_step(self, number: int, loss: object) -> tuple[bool, list[GroupOptions]]:
        stepper = self.steppers[number]
        return stepper.resume(loss), stepper.options()

    def abandon_step(self, number: int) -> None:
        self.steppers[number].abandon()

    def optimizer_zero_grad(self, number: int, set_to_none: bool) -> None:
        self.steppers[number].optimizer.zero_grad(set_to_none=set_to_none)

    def optimizer_state(self, number: int, groups: list[GroupOptions]) -> dict[str, Any]:
        stepper = self.steppers[number]
        stepper.set_options(groups)
        return stepper.optimizer.state_dict()

    def load_optimizer_state(self, number: int, state: dict[str, Any]) -> list[GroupOptions]:
        stepper = self.steppers[number]
        stepper.optimizer.load_state_dict(state)
        return stepper.options()

    def drop_optimizer(self, number: int) -> None:
        self.steppers.pop(number, None)


here = HostedModule()


def serve(deferred_calls: list[tuple[int, DeferredCall]], name: str, args: tuple[Any, ...]) -> Any:
    """Runs the deferred calls that are new, then the call."""
    here.current_graph = None
    for number, (deferred, arguments) in deferred_calls:
        if number > here.last_deferred:
            here.last_deferred = number
            getattr(here, deferred)(*arguments)
    result = getattr(here, name)(*args)
    if here.device.type == "cuda":
        torch.cuda.synchronize(here.device)  # Queued kernels must count as compute time.
    return result


def add_code(step: InlinePayload) -> None:
    """Applies an Environment step to this process, which is past its build steps."""
    environment.enter(unpack_request(step.head, step.buffers))


def device_problem(device: torch.device) -> str | None:
    if device.type == "cuda" and torch_internals.is_forked_from_cuda():
        return "`setup` has used CUDA, which no fork survives; do that in the module's factory"
    try:
        torch.empty(1, device=device)
    except Exception as error:  # Its type depends on the device and on how torch was built.
        reason = str(error).strip().partition("\n")[0].partition(". ")[0]
        return f"{reason or type(error).__name__} (torch {torch.__version__})"
    return None
