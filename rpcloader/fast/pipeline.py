"""Runs a torchvision `Compose`, with the steps that it knows on their fast paths."""

import enum
import functools
import sys
from collections.abc import Sequence
from types import FrameType, ModuleType
from typing import Any

from rpcloader.fast import batches, machine_code, switch, tables
from rpcloader.fast.patches import is_unpatched
from rpcloader.fast.planned_image import PlannedImage, planned, real
from rpcloader.torch_compat.torch_internals import has_forward_hooks


class _Role(enum.Enum):
    OTHER = enum.auto()
    # It only asks for an image's size, and crops, resizes or flips it.
    GEOMETRY = enum.auto()
    # It turns an image into a tensor, or a tensor into another, value by value.
    TO_TENSOR = enum.auto()
    BY_VALUE = enum.auto()


_V1, _V2, _TIMM = "torchvision.transforms.transforms", "torchvision.transforms.v2.", "timm.data."
_GEOMETRY = "RandomResizedCrop Resize CenterCrop RandomCrop RandomHorizontalFlip RandomVerticalFlip"
# The start of a module's name, some of its classes, and their role. A subclass has no role.
_KNOWN = [
    (_V1, _GEOMETRY, _Role.GEOMETRY),
    (_V2, _GEOMETRY, _Role.GEOMETRY),
    (_TIMM, "RandomResizedCropAndInterpolation ResizeKeepRatio", _Role.GEOMETRY),
    (_V1, "ToTensor PILToTensor", _Role.TO_TENSOR),
    (_V2, "ToTensor PILToTensor ToImage", _Role.TO_TENSOR),
    (_TIMM, "MaybeToTensor MaybePILToTensor", _Role.TO_TENSOR),
    (_V1, "Normalize ConvertImageDtype", _Role.BY_VALUE),
    (_V2, "Normalize ConvertImageDtype ToDtype ToPureTensor", _Role.BY_VALUE),
]
# The methods that get the image, and the modules whose functions they pass it to.
_METHODS = ("forward", "transform", "get_params", "make_params")
_FUNCTIONALS = [
    f"torchvision.transforms.{name}"
    for name in ("functional", "_functional_pil", "_functional_tensor")
]


@functools.lru_cache(256)
def _role_of_class(kind: type) -> _Role:
    for module, names, role in _KNOWN:
        if str(kind.__module__).startswith(module) and kind.__qualname__ in names.split():
            return role
    return _Role.OTHER


@functools.cache
def _library_bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if base.__module__.startswith(("torchvision.", _TIMM))]


def _role(step: Any) -> _Role:
    role = _role_of_class(type(step))  # type: ignore[arg-type]
    is_as_shipped = (
        role is not _Role.OTHER
        and not has_forward_hooks(step)
        and vars(step).keys().isdisjoint(_METHODS)
        and all(map(is_unpatched, _library_bases(step.__class__)))
    )
    return role if is_as_shipped else _Role.OTHER


def _run(compose: Any, value: Any, caller: FrameType) -> Any:
    steps, at = compose.transforms, 0
    while at < len(steps):
        step, role = steps[at], _role(steps[at])
        value = planned(value) if role in (_Role.GEOMETRY, _Role.TO_TENSOR) else real(value)
        if role is _Role.TO_TENSOR and type(value) is PlannedImage:
            tail = _tail(steps, at)
            # The strides of a tensor with a side of one pixel are not those of any other.
            if min(value.size) > 1 and (table := tables.table_for(tail, value.mode)):
                at += len(tail)
                if not table.is_proven:
                    value = tables.prove(table, tail, value)
                    continue
                coded = tables.planes_of(value, table)
                if at == len(steps):
                    return batches.sample_of(coded, compose, caller)
                value = coded.expand()
                continue
        value, at = step(value if role is _Role.GEOMETRY else real(value)), at + 1
    return real(value)


def _tail(steps: Sequence[Any], start: int) -> Sequence[Any]:
    stop = start + 1
    while stop < len(steps) and _role(steps[stop]) is _Role.BY_VALUE:
        stop += 1
    return steps[start:stop]


def install(module: ModuleType) -> None:
    """Called with the module of either version's `Compose`."""
    name = "__call__" if module.__name__ == _V1 else "forward"
    own = getattr(module.Compose, name)

    @functools.wraps(own)
    def forward(self: Any, *inputs: Any, **named: Any) -> Any:
        if (
            len(inputs) == 1
            and not named
            and type(self.transforms) in (list, tuple)
            and self.transforms
            and switch.is_on(tables.PATH)
            and any(_role_of_class(type(step)) is not _Role.OTHER for step in self.transforms)  # type: ignore[arg-type]
            and machine_code.is_ready()
            and all(is_unpatched(sys.modules[name]) for name in _FUNCTIONALS if name in sys.modules)
        ):
            return _run(self, inputs[0], sys._getframe(1))
        return own(self, *inputs, **named)

    if getattr(own, "__globals__", None) is vars(module):  # A user's replacement stays in place.
        setattr(module.Compose, name, forward)
