"""The gradient of a RemoteModule's placeholder, which stands for all the remote gradients."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Calls one of HostedModule's methods by name.
RemoteCall = Callable[..., Any]

_NORMS = (torch.linalg.vector_norm, torch.linalg.norm, torch.norm, Tensor.norm)
_IN_PLACE = (Tensor.mul_, Tensor.div_, Tensor.clamp_, Tensor.clip_)
_ALIASES = (Tensor.detach, vars(torch._C.TensorBase)["data"].__get__)


class PlaceholderGradient(Tensor):
    """Its norm is that of the remote gradients, and scaling or clamping it applies to them.

    torch's clipping functions take a subclass one tensor at a time, and so work on them unchanged.
    Every other operation sees only the one local element.
    """

    # Weak, or the autograd graph would hide a reference cycle from the garbage collector.
    remote_call: "weakref.WeakMethod[RemoteCall]"

    @classmethod
    def of(cls, local: Tensor, remote_call: "weakref.WeakMethod[RemoteCall]") -> Tensor:
        gradient = local.as_subclass(cls)
        gradient.remote_call = remote_call
        return gradient

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        reference = vars(first).get("remote_call") if isinstance(first, cls) else None
        if reference and (call := reference()):
            if func in _NORMS:
                return call("grad_norm", _order(*args[1:2], **kwargs))
            if func in _IN_PLACE:
                call("change_gradients", func.__name__, args[1:], kwargs)
                return first  # The local element only records whether it has been zeroed.
        result = Tensor.__torch_function__(func, (), args, kwargs)  # type: ignore[no-untyped-call]
        if reference and func in _ALIASES:
            return cls.of(result, reference)
        return result


def _order(*given: Any, **options: Any) -> float:
    order = given[0] if given else options.get("ord", options.get("p"))
    return 2.0 if order in (None, "fro") else float(order)
