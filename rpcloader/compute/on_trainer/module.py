"""RemoteModule: an nn.Module whose weights and work are on one node."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from rpcloader.compute.on_node.hosted_module import ModuleDefinition, Selector
from rpcloader.compute.on_trainer import autograd
from rpcloader.compute.on_trainer.optimizer import RemoteOptimizer
from rpcloader.compute.on_trainer.proxy import Proxy, untraced
from rpcloader.compute.on_trainer.stats import ModuleStats
from rpcloader.compute.shared.call_modes import Modes
from rpcloader.torch_compat import seeding
from rpcloader.torch_compat.torch_internals import layer_records, set_layer_records
from rpcloader.trainer.client.pool import Workers, pool_for
from rpcloader.trainer.remote_dataset.backend import request_seed

Result = TypeVar("Result")

# The placeholder's name in named_parameters(). Code that picks weights by name must pick it too, or
# a write that misses the remote weights would go unnoticed.
_PLACEHOLDER = "weight_stand_in"


class RemoteModule(nn.Module):
    """Keeps `module(*args, **kwargs)`, or a copy of an instance, in one process on one node.

    The node is the first of `workers` that has `device`. A local optimizer can't reach the weights
    there: use `optimizer()`. docs/compute.md has the rest.
    """

    def __init__(
        self,
        workers: Workers,
        module: nn.Module | Callable[..., nn.Module],
        args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        device: str | torch.device = "cpu",
    ) -> None:
        super().__init__()
        args, kwargs = tuple(args), dict(kwargs or {})
        if not callable(module):
            raise TypeError(
                "`module` must be an nn.Module, or a class or function that makes one, not a "
                f"{type(module).__name__}"
            )
        if isinstance(module, nn.Module) and (args or kwargs):
            raise TypeError("`args` and `kwargs` are for a class or a function, not an instance")
        definition = ModuleDefinition(
            module,
            args,
            kwargs,
            torch.device(device),
            torch.get_default_dtype(),
            seeding.cpu_states(),
            request_seed(),
        )
        self._proxy = Proxy(pool_for(workers), definition)
        # Advance the generators as if the factory had run here, so later draws match a local run.
        seeding.set_global_states(self._proxy.built.generators)
        self.training = self._proxy.built.training
        self.register_parameter(_PLACEHOLDER, self.stand_in)
        hooks: Any = self  # torch leaves these two untyped.
        hooks.register_state_dict_post_hook(_add_remote_state)
        hooks.register_load_state_dict_pre_hook(_load_remote_state)

    @property
    def stand_in(self) -> nn.Parameter:
        """The one local parameter, which stands for all the remote ones."""
        return self._proxy.placeholder.parameter

    @property
    def node(self) -> str:
        return self._proxy.process.node

    def __setattr__(self, name: str, value: Any) -> None:
        proxy = vars(self).get("_proxy")
        if proxy and name in proxy.built.attributes and not name.startswith("_"):
            raise AttributeError(
                f"{name!r} belongs to the module on the node, which assigning it here would not "
                f"reach. Use module.run(lambda m: setattr(m, {name!r}, ...))."
            )
        super().__setattr__(name, value)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return untraced(autograd.forward)(self._proxy, args, kwargs)

    def optimizer(
        self,
        factory: Callable[..., torch.optim.Optimizer],
        /,
        params: Selector | None = None,
        **options: Any,
    ) -> RemoteOptimizer:
        """Makes `factory(module.parameters(), **options)` on the node.

        `params(module)` may pick some of the parameters, or return groups.
        """
        return RemoteOptimizer(self._proxy, factory, params, options)

    def run(self, fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
        """Runs `fn(module, *args, **kwargs)` on the node. No gradient flows through the call."""
        self._proxy.can_be_trained = True
        modes = Modes.current(self._proxy.device.type, "cpu")
        result: Result = self._proxy.call("run", fn, args, kwargs, modes)
        self._proxy.note_use()
        return result

    def apply(self, fn: Callable[[nn.Module], None]) -> "RemoteModule":
        """Calls `fn` on each remote layer, on the node, and then on this module."""
        modes = Modes.current(self._proxy.device.type, "cpu")
        self._proxy.call("apply", fn, modes)
        super().apply(fn)
        self._proxy.placeholder.renew_values()  # The remote weights have had `fn` already.
        return self

    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, *, together_with: Iterable[Tensor] = ()
    ) -> Tensor:
        """Clips the remote gradients and those of `together_with` by their joint norm."""
        local = [together_with] if isinstance(together_with, Tensor) else list(together_with)
        weights = [self.stand_in, *(weight for weight in local if weight is not self.stand_in)]
        total: Tensor = nn.utils.clip_grad_norm_(weights, max_norm, norm_type)
        return total

    def train(self, mode: bool = True) -> "RemoteModule":
        super().train(mode)
        self._proxy.defer("train", mode)
        return self

    def requires_grad_(self, requires_grad: bool = True) -> "RemoteModule":
        super().requires_grad_(requires_grad)
        # Send it even if the placeholder is unchanged, as the factory may have frozen some layers.
        self._proxy.placeholder.resend_requires_grad()
        return self

    def stats(self) -> ModuleStats:
        return self._proxy.recorder.report()

    def close(self) -> None:
        """Ends the process on the node, which drops the module's weights."""
        self._proxy.process.close()

    def __enter__(self) -> "RemoteModule":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def extra_repr(self) -> str:
        return f"{self._proxy.built.type_name} on {self.node}, device={str(self._proxy.device)!r}"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a RemoteModule can't be pickled or copied, as its weights are on a node. Save its "
            "state_dict(), or fetch a local copy with module.run(lambda m: m)."
        )


def _add_remote_state(
    module: RemoteModule, state: dict[str, Any], prefix: str, metadata: object
) -> None:
    del state[prefix + _PLACEHOLDER]
    _merge_state(state, prefix, module._proxy.call("state_dict"))


def _load_remote_state(
    module: RemoteModule,
    state: dict[str, Any],
    prefix: str,
    metadata: object,
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    # `state` is torch's own copy. What is left in it must match the local parameters.
    ours = {key[len(prefix) :]: state.pop(key) for key in list(state) if key.startswith(prefix)}
    ours = _with_layer_versions(ours, prefix)
    state[prefix + _PLACEHOLDER] = module.stand_in
    absent, surplus, problems = module._proxy.call("load_state_dict", ours)
    missing += [prefix + key for key in absent]
    unexpected += [prefix + key for key in surplus]
    errors += [f"{prefix}* on {module.node}: {problem}" for problem in problems]


def _merge_state(whole: dict[str, Any], prefix: str, part: Mapping[str, Any]) -> None:
    """Carries over the layers' versions too, by which a layer recognizes an old checkpoint."""
    whole.update({prefix + key: value for key, value in part.items()})
    if (table := layer_records(whole)) is not None:
        for name, record in (layer_records(part) or {}).items():
            table[prefix + name if name else prefix[:-1]] = record


def _with_layer_versions(items: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Returns `items` with the versions under `prefix` in the state dict that is being loaded."""
    part = OrderedDict(items)
    if (records := layer_records(_being_loaded())) is not None:
        ours = {
            # torch notes assign=True there, which would take the weights from their optimizer.
            name[len(prefix) :]: {**record, "assign_to_params_buffers": False}
            for name, record in records.items()
            if f"{name}.".startswith(prefix)
        }
        set_layer_records(part, ours)
    return part


def _being_loaded() -> object:
    """Finds the whole state dict, since torch gives a hook only its own module's version."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not nn.Module.load_state_dict.__code__:
        frame = frame.f_back
    return frame.f_locals["state_dict"] if frame else None
