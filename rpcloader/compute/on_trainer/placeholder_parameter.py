"""One local parameter that stands for all the remote ones.

A parent's zero_grad(), requires_grad_() and to() never call its children: they go straight to the
parameters. What they did to this one is passed on to the node with the next call.
"""

import math
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from rpcloader.compute.on_node.hosted_module import DeferredCall
from rpcloader.compute.on_trainer.placeholder_gradient import PlaceholderGradient, RemoteCall
from rpcloader.errors import RpcLoaderError

# Its gradient until that is zeroed. Too small to show in a norm; and if scaling or a narrow dtype
# rounds it away, the sign is left.
_MARK = -1e-30


class PlaceholderParameter:
    """Its gradient always holds a mark, so that a zeroing can be seen afterwards."""

    def __init__(self, dtype: torch.dtype, requires_grad: bool, remote_call: RemoteCall) -> None:
        self._remote_call = weakref.WeakMethod(remote_call)
        with torch.inference_mode(False):
            self.parameter = nn.Parameter(torch.zeros(1, dtype=dtype, device="cpu"))
        hook: Any = self.parameter.register_hook  # torch leaves it untyped.
        hook(_refuse_gradient)
        self.parameter.requires_grad_(requires_grad)
        # The set_to_none of a zero_grad() that has been seen and not yet passed on.
        self._zeroed: bool | None = None
        # As the node was last told.
        self._dtype = dtype
        self._requires_grad: bool | None = requires_grad
        self._mark()

    def resend_requires_grad(self) -> None:
        self._requires_grad = None

    def changes(self) -> Iterator[DeferredCall]:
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
        if gradient is None or _is_plain_zero(gradient.item()):
            self._zeroed = self._zeroed or gradient is None
            self._mark()
        elif type(gradient) is not PlaceholderGradient:  # A parent's to() may replace it.
            self._mark()

    def _mark(self) -> None:
        with torch.inference_mode(False):
            mark = torch.full_like(self.parameter, _MARK)
            self.parameter.grad = PlaceholderGradient.of(mark, self._remote_call)


def _refuse_gradient(gradient: torch.Tensor | None) -> None:
    """The module's own backward pass gives it none."""
    if gradient is not None:
        raise RpcLoaderError(
            "the loss uses a RemoteModule's placeholder, `stand_in`, as a penalty on all "
            "parameters does, and would miss the remote weights. Leave it out, and give the remote "
            "optimizer a weight_decay, or return the penalty from the module's forward()."
        )


def _is_plain_zero(value: float) -> bool:
    return value == 0 and math.copysign(1, value.real) > 0
