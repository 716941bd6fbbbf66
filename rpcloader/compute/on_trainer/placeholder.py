"""One local parameter that stands for all of a RemoteModule's parameters, and its gradient.

A parent's zero_grad(), requires_grad_() and to() never call its children: they go straight to the
parameters. What they did to the placeholder is passed on to the node with the next call. A write to
the placeholder's values can't be passed on, so it is refused.
"""

import itertools
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rpcloader.compute.on_node.hosted_module import DeferredCall
from rpcloader.errors import RpcLoaderError

# The placeholder's gradient until it is zeroed. The mark is too small to show in a norm, and if
# scaling or a narrow dtype rounds it away, its sign is left.
_MARK = -1e-30
# The placeholder holds two values. The first is so small that a step along the mark changes it. The
# second is large enough for clamping to change it. Any floating dtype holds them exactly, but
# float16 turns the first into -0. Each module takes a new pair whenever its weights may change, so
# that a copy from another module, or from an earlier time, shows. The two cycles have coprime
# lengths, so a pair comes back only after 128 * 127 others.
_tiny_values = itertools.cycle([-(2.0**-123) * (1 + n / 128) for n in range(128)])
_large_values = itertools.cycle([2 + n / 64 for n in range(127)])

# Calls one of HostedModule's methods by name.
RemoteCall = Callable[..., Any]

_NORMS = (torch.linalg.vector_norm, torch.linalg.norm, torch.norm, Tensor.norm)
_IN_PLACE = (Tensor.mul_, Tensor.div_, Tensor.clamp_, Tensor.clip_)
_ALIASES = (Tensor.detach, vars(torch._C.TensorBase)["data"].__get__)


class PlaceholderGradient(Tensor):
    """Stands for the remote gradients: its norm is theirs, and scaling or clamping reaches them.

    torch's clipping functions take a subclass one tensor at a time, and so work on it unchanged.
    Every other operation sees only the local elements.
    """

    # A strong reference would make a cycle, which the autograd graph hides from the collector.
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
                return first  # The local elements only record whether they have been zeroed.
        result = Tensor.__torch_function__(func, (), args, kwargs)  # type: ignore[no-untyped-call]
        if reference and func in _ALIASES:
            return cls.of(result, reference)
        return result


def _order(*given: Any, **options: Any) -> float:
    order = given[0] if given else options.get("ord", options.get("p"))
    return 2.0 if order in (None, "fro") else float(order)


class PlaceholderParameter:
    """Keeps known values in the placeholder and its gradient, so that changes show afterwards."""

    def __init__(self, dtype: torch.dtype, requires_grad: bool, remote_call: RemoteCall) -> None:
        self._remote_call = weakref.WeakMethod(remote_call)
        with torch.inference_mode(False):
            # It is a matrix, because many initializers pass over parameters of one dimension.
            self.parameter = nn.Parameter(torch.zeros(1, 2, dtype=dtype, device="cpu"))
        # A local optimizer may check the values while another thread's remote step renews them.
        self._values_lock = threading.RLock()
        self.renew_values()
        # A local optimizer may write to the placeholder. Proxy checks that a remote one steps too.
        self._is_being_stepped = False
        hook: Any = self.parameter.register_hook  # torch leaves it untyped.
        hook(_refuse_gradient)
        self.parameter.requires_grad_(requires_grad)
        # The set_to_none of a zero_grad() that has been seen and not yet passed on.
        self._zeroed: bool | None = None
        # The node was last told these two.
        self._dtype = dtype
        self._requires_grad: bool | None = requires_grad
        self._mark()

    def resend_requires_grad(self) -> None:
        self._requires_grad = None

    def renew_values(self) -> None:
        # Inference mode allows the write even if a parent's to() ran in that mode.
        with self._values_lock, torch.inference_mode():
            self._values = next(_tiny_values), next(_large_values)
            self.parameter.data[0, 0], self.parameter.data[0, 1] = self._values

    def before_local_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._refuse_write()
        self._is_being_stepped = True
        # In an optimizer's checkpoint from an earlier release, the placeholder had one element.
        state = optimizer.state.get(self.parameter, {})
        for name, value in state.items():
            if isinstance(value, Tensor) and value.shape == (1,) and name != "step":
                state[name] = value.expand_as(self.parameter).clone()

    def after_local_step(self) -> None:
        with self._values_lock:
            self.renew_values()
            self._is_being_stepped = False

    def _refuse_write(self) -> None:
        with self._values_lock:
            [[tiny, large]], (own_tiny, own_large) = self.parameter.tolist(), self._values
            is_intact = large == own_large and tiny in (own_tiny, 0) and not _is_positive_zero(tiny)
            if is_intact or self._is_being_stepped:
                return
            self.renew_values()
        raise RpcLoaderError(
            "something has written to a RemoteModule's placeholder, `stand_in`, as a loop over "
            "parameters() does to initialize them, update them or put back earlier or averaged "
            "values. That misses the remote weights. Leave `stand_in` out of the loop, and run the "
            "loop on the node as well, with module.run(fn). To train the remote weights, use "
            "module.optimizer(...), and to save and restore them, use state_dict()."
        )

    def changes(self) -> Iterator[DeferredCall]:
        """Yields the calls that pass on what has been done to the placeholder."""
        self._refuse_write()
        parameter = self.parameter
        if parameter.dtype is not self._dtype:
            yield "convert", (parameter.dtype,)
            self._dtype = parameter.dtype
        if parameter.requires_grad is not self._requires_grad:
            yield "requires_grad", (parameter.requires_grad,)
            self._requires_grad = parameter.requires_grad
        self._note_zeroing()
        if self._zeroed is not None:
            yield "zero_grad", (self._zeroed,)
            self._zeroed = None

    def _note_zeroing(self) -> None:
        gradient = self.parameter.grad
        value = 0.0 if gradient is None else gradient.tolist()[0][0]
        if _is_positive_zero(value):
            self._zeroed = self._zeroed or gradient is None
        # A parent's to() may replace the gradient, or round the mark away on its way through a
        # narrow dtype. A hand-written step along such a mark would then change nothing.
        if value == 0 or type(gradient) is not PlaceholderGradient:
            self._mark()

    def _mark(self) -> None:
        with torch.inference_mode(False):
            mark = torch.full_like(self.parameter, _MARK)
            self.parameter.grad = PlaceholderGradient.of(mark, self._remote_call)


def _refuse_gradient(gradient: torch.Tensor | None) -> None:
    """The module's own backward pass gives the placeholder no gradient, but a penalty does."""
    if gradient is not None:
        raise RpcLoaderError(
            "the loss uses a RemoteModule's placeholder, `stand_in`, as a penalty on all "
            "parameters does, and would miss the remote weights. Leave it out, and give the remote "
            "optimizer a weight_decay, or return the penalty from the module's forward()."
        )


def _is_positive_zero(value: float) -> bool:
    return value == 0 and math.copysign(1, value.real) > 0
