"""The usual end of a pipeline, from an image to normalised floats, as a table for each channel.

Each of its steps maps a pixel's value in a channel to a new value, whatever the other pixels are.
So the library's own transforms fill the table, by being run on an image of all 256 values.
"""

import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from rpcloader.fast import patches, switch
from rpcloader.fast.machine_code import Block, kernels
from rpcloader.fast.planned_image import PlannedImage
from rpcloader.payload.buffers.allocators import bytes_of

PATH = "ToTensor and Normalize"
PROFILED_AS = {
    "planes_of": "ToTensor and Normalize (fast path)",
    "expand": "ToTensor and Normalize (fast path)",
}

# The attributes on which the result of one of these steps depends.
_SETTINGS = ("mean", "std", "dtype", "scale")
# A program that makes a new Normalize for each sample would fill a table for each.
_MAX_TABLES = 32
_RAMP_SIZE = 128, 2

Steps = Sequence[Callable[[Any], Any]]
_tables: dict[tuple[object, ...], "Table | None"] = {}


class Table:
    """What some steps make of each value in each channel, and how their result is laid out."""

    def __init__(self, ramp: torch.Tensor) -> None:
        self.channels, self.dtype, self._class = len(ramp), ramp.dtype, type(ramp)
        self.values = ramp.as_subclass(torch.Tensor).reshape(self.channels, 256).contiguous()
        self.is_interleaved = ramp.stride(0) == 1
        self.is_proven = False

    def stacks_plainly(self) -> bool:
        """Whether a batch is a plain tensor. After `set_return_type`, one of TVTensors is not."""
        return type(torch.stack([self.values.as_subclass(self._class)])) is torch.Tensor

    def strides(self, width: int, height: int) -> tuple[int, int, int]:
        if self.is_interleaved:
            return 1, width * self.channels, self.channels
        return width * height, width, 1


class CodedImage(NamedTuple):
    """A tensor in the form of a plane of bytes for each channel, and their table."""

    planes: Block
    size: tuple[int, int]
    table: Table

    def expand(self) -> torch.Tensor:
        (width, height), table = self.size, self.table
        shape, strides = (table.channels, height, width), table.strides(width, height)
        tensor = torch.empty_strided(shape, strides, dtype=table.dtype, device="cpu")
        self._call("look_up", tensor)
        return tensor if table._class is torch.Tensor else tensor.as_subclass(table._class)

    def equals(self, tensor: torch.Tensor) -> bool:
        """Whether `tensor` has the bits that `expand` gave it, after the user's code has had it."""
        (width, height), table = self.size, self.table
        return (
            type(tensor) is table._class
            and tensor.dtype is table.dtype
            and tensor.shape == (table.channels, height, width)
            and tensor.is_cpu
            and not (tensor.requires_grad or tensor.is_neg() or tensor.layout != torch.strided)
            and tensor.stride() == table.strides(width, height)
            and not self._call("differs", tensor)
        )

    def is_at(self, address: int) -> bool:
        """Whether the memory there holds this image's values, one channel after the other."""
        table, count = self.table, self.size[0] * self.size[1]
        addresses = self.planes.address, table.values.data_ptr(), address
        return not kernels[f"differs{table.dtype.itemsize}"](*addresses, table.channels, count, 1)

    def _call(self, kernel: str, tensor: torch.Tensor) -> Any:
        (width, height), table = self.size, self.table
        addresses = self.planes.address, table.values.data_ptr(), tensor.data_ptr()
        step = table.channels if table.is_interleaved else 1
        run = kernels[f"{kernel}{table.dtype.itemsize}"]
        return run(*addresses, table.channels, width * height, step)


def planes_of(image: PlannedImage, table: Table) -> CodedImage:
    count, block = image.width * image.height, image.as_block()
    planes = Block(table.channels * count)
    if table.channels == 1:
        planes.data[:] = block.data[:count]
    else:
        kernels["split"](block.address, planes.address, count)
    return CodedImage(planes, image.size, table)


def table_for(steps: Steps, mode: str) -> Table | None:
    """None if these steps must run as they are written."""
    settings = [_frozen(vars(step).get(name)) for step in steps for name in _SETTINGS]
    # For a value that is no tensor, this says whether a `TorchFunctionMode` is active.
    if NotImplemented in settings or torch.overrides.has_torch_function((mode,)):
        return None
    key = (mode, torch.get_default_dtype(), *map(type, steps), *settings)
    if key not in _tables and len(_tables) < _MAX_TABLES:
        _tables[key] = _fill(steps, mode)
    return _tables.get(key)


def _frozen(setting: Any) -> object:
    """A key for a number or for a number per channel. Anything else gives NotImplemented."""
    if setting is None or type(setting) in (bool, int, float, torch.dtype):
        return setting
    if type(setting) in (torch.Tensor, np.ndarray) and setting.ndim == 1:
        return NotImplemented if getattr(setting, "requires_grad", 0) else tuple(setting.tolist())
    is_numbers = type(setting) in (list, tuple) and all(isinstance(n, int | float) for n in setting)
    return tuple(setting) if is_numbers else NotImplemented


class _UsersCode(BaseException):
    """A step was about to call code that is not a library's, such as a patched function."""


def _stop_at_users_code(frame: FrameType, event: str, _: object) -> None:
    module = str(frame.f_globals.get("__name__"))
    # A named tuple's constructor is generated code, with a module name that is made up.
    if event == "call" and not (patches.is_librarys(module) or module.startswith("namedtuple_")):
        raise _UsersCode


def _fill(steps: Steps, mode: str) -> Table | None:
    values = np.arange(256, dtype=np.uint8).repeat(len(mode))
    ramp: Any = Image.frombytes(mode, _RAMP_SIZE, values.tobytes())
    ramp.tobytes()  # Its first call imports a module, and an import hook would count as user code.
    profiler = sys.getprofile()
    if not (profiler is None or callable(profiler)):
        return None  # cProfile is running, and `setprofile` could not put it back.
    sys.setprofile(_stop_at_users_code)
    try:
        for step in steps:
            ramp = step(ramp)
    except (Exception, _UsersCode):
        return None  # The steps then run as written, and raise any error in their own words.
    finally:
        sys.setprofile(profiler)
    width, height = _RAMP_SIZE
    if ramp.shape != (len(mode), height, width) or f"look_up{ramp.itemsize}" not in kernels:
        return None
    return Table(ramp) if ramp.is_cpu else None


def prove(table: Table, steps: Steps, image: PlannedImage) -> torch.Tensor:
    """Runs the steps as written on the first real image, and holds the table to their result."""
    expected: Any = image.real()
    for step in steps:
        expected = step(expected)
    with switch.off_on_error(PATH):
        table.is_proven = _described(planes_of(image, table).expand()) == _described(expected)
        if not table.is_proven:
            switch.switch_off(PATH, "its table differs from the installed transforms on an image")
    return expected  # type: ignore[no-any-return]


def _described(tensor: torch.Tensor) -> object:
    layout = type(tensor), tensor.dtype, tensor.shape, tensor.stride(), tensor.requires_grad
    return layout, bytes_of(tensor).tobytes()
