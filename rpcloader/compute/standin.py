"""One local parameter that stands for all the remote ones.

A parent's zero_grad(), requires_grad_() and to() never call its children: they go straight to the
parameters. What they did to this one is passed on to the node with the next call.
"""

import math
from collections.abc import Iterator

import torch
from torch import nn

from rpcloader.compute.resident import Errand

# Its gradient until that is zeroed. Too small to show in a norm; and if scaling or a narrow dtype
# rounds it away, the sign is left.
_MARK = -1e-30


class StandIn:
    def __init__(self, dtype: torch.dtype) -> None:
        with torch.inference_mode(False):
            self.parameter = nn.Parameter(torch.zeros(1, dtype=dtype, device="cpu"))
        # As the node was last told.
        self._dtype = dtype
        self._requires_grad: bool | None = True
        self._mark()

    def resend_requires_grad(self) -> None:
        self._requires_grad = None

    def changes(self) -> Iterator[Errand]:
        parameter = self.parameter
        if parameter.dtype is not self._dtype:
            yield "convert", (parameter.dtype,)
            self._dtype = parameter.dtype
        if parameter.requires_grad is not self._requires_grad:
            yield "requires_grad", (parameter.requires_grad,)
            self._requires_grad = parameter.requires_grad
        if parameter.grad is None or _is_plain_zero(parameter.grad.item()):
            yield "zero_grad", (parameter.grad is None,)
            self._mark()

    def _mark(self) -> None:
        with torch.inference_mode(False):
            self.parameter.grad = torch.full_like(self.parameter, _MARK)


def _is_plain_zero(value: float) -> bool:
    return value == 0 and math.copysign(1, value.real) > 0
