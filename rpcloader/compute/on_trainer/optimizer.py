"""RemoteOptimizer: the options are kept here, the state and the steps on the node."""

import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from rpcloader.compute.on_node.hosted_module import Selector
from rpcloader.compute.on_node.stepping import GroupOptions, options_of
from rpcloader.compute.on_trainer.proxy import Proxy
from rpcloader.trainer.scheduling.records import next_number


class RemoteOptimizer(torch.optim.Optimizer):
    """Made by `RemoteModule.optimizer`. Its groups hold options only: their "params" are empty."""

    def __init__(
        self,
        proxy: Proxy,
        factory: Callable[..., torch.optim.Optimizer],
        select: Selector | None,
        options: GroupOptions,
    ) -> None:
        if select is not None:
            _check_selector(select)
        self._proxy, self._number = proxy, next_number()
        weakref.finalize(self, proxy.defer, "drop_optimizer", self._number)
        defaults, groups = proxy.call("add_optimizer", self._number, factory, select, options)
        proxy.can_be_trained = True
        self._mirroring = True  # The base class adds the groups, which the node has already.
        super().__init__([{**group, "params": []} for group in groups], defaults)
        self._mirroring = False

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group, whose "params" must be a function that picks them from the module."""
        if not self._mirroring:
            select = _check_selector(param_group["params"])
            added = self._call("add_param_group", select, options_of(param_group))
            param_group = {**added, "params": []}
        self.param_groups.append(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._proxy.defer("optimizer_zero_grad", self._number, set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Steps on the node. `closure` runs here as often as needed, giving the first loss."""
        losses: list[Any] = []
        try:
            wants_loss, groups = self._call("step", self._options(), closure is not None)
            while closure and wants_loss:
                with torch.enable_grad():
                    loss = closure()
                losses = losses or [loss]
                detached = loss.detach() if isinstance(loss, torch.Tensor) else loss
                wants_loss, groups = self._call("resume_step", detached)
        except BaseException:
            self._proxy.defer("abandon_step", self._number)
            raise
        for group, options in zip(self.param_groups, groups, strict=True):
            group.update(options)
        self._proxy.note_use()
        return losses[0] if losses else None

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = self._call("optimizer_state", self._options())
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        groups = self._call("load_optimizer_state", state_dict)
        self.param_groups = [{**group, "params": []} for group in groups]

    def _options(self) -> list[GroupOptions]:
        return [options_of(group) for group in self.param_groups]

    def _call(self, name: str, *args: object) -> Any:
        return self._proxy.call(name, self._number, *args)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a RemoteModule's optimizer can't be pickled or copied; use state_dict()")


def _check_selector(select: Any) -> Selector:
    if not callable(select):
        raise TypeError(
            "the parameters are on the node, so `params` must be a function that picks them from "
            f"the module, such as `lambda m: m.head.parameters()`, not a {type(select).__name__}"
        )
    selector: Selector = select
    return selector
