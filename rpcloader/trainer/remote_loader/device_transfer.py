"""Pinned memory, and copies to the training device that overlap with its work."""

import copy
import inspect
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from rpcloader.errors import warn_user
from rpcloader.introspection.object_graph import data_parts, is_a, optional_attribute, walk
from rpcloader.payload.buffers.allocators import Allocator
from rpcloader.trainer.remote_loader import accelerator as accelerators
from rpcloader.trainer.remote_loader.accelerator import DeviceStream, Event

_ATOMS = (str, bytes, int, float, type(None))
_CONTAINERS = (Mapping, deque, list, tuple, set, frozenset)
_MAX_WALKED = 100_000
# Each copy that has yet to finish holds a batch of pinned memory.
_MAX_PENDING_COPIES = 2

# For each device, the CUDA streams on which batches have been handed over.
_consumer_streams: defaultdict[int, dict[DeviceStream, None]] = defaultdict(dict)


class Staged(NamedTuple):
    batch: Any
    copied: Event | None = None
    tensors: Sequence[torch.Tensor] = ()


class _Stopwatch:
    total_s = 0.0

    def __enter__(self) -> None:
        self._started = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.total_s += time.perf_counter() - self._started


class _Results(TorchFunctionMode):
    """Notes the tensors that torch's functions return, wherever an object then keeps them."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        parts = result if is_a(result, tuple | list) else [result]
        self.tensors += (part for part in parts if is_a(part, torch.Tensor))
        return result


class DeviceTransfer:
    """Moves batches to the device in two stages, so that a copy can start a batch early.

    For CUDA, batches are allocated and filled on the device's copy stream. That first waits for all
    work so far on the streams that use them, so it never overwrites a freed batch too early. This
    holds for tensors inside any object. Those that Python sees also get `record_stream`, as torch
    may unmap their memory (expandable segments) or give it to another stream (cudaMallocAsync).
    """

    def __init__(
        self, device: torch.device | None, transform: Callable[[Any], Any] | None, pin: bool
    ) -> None:
        self._transform = transform
        # This times CUDA calls and the transform, whose waits are for the GPU and not for data.
        self.stopwatch = _Stopwatch()
        self.allocator: Allocator | None = None
        self._accelerator = gpu = accelerators.accelerator
        self._pending: deque[Event] = deque()
        self._index: int | None = None
        if device is not None and device.type == "cuda":
            if not gpu.has_cuda():
                raise RuntimeError(
                    f"device={str(device)!r} was asked for, but CUDA is not available here. Use "
                    'device="cpu", or check the driver and CUDA_VISIBLE_DEVICES.'
                )
            self._index = gpu.current_index() if device.index is None else device.index
            device = torch.device("cuda", self._index)
        self._device = device
        if (pin or self.works_ahead) and gpu.can_pin():
            index = gpu.current_index() if self._index is None else self._index
            self.allocator = partial(gpu.allocate_pinned, index=index)
        elif pin:
            warn_user(
                "'pin_memory' argument is set as true but no accelerator is found that can use "
                "pinned memory, so batches arrive in ordinary memory."
            )

    @property
    def works_ahead(self) -> bool:
        return self._index is not None

    def stage(self, batch: Any) -> Staged:
        """Starts the copy, which overlaps with whatever is queued on the device after this."""
        gpu, index = self._accelerator, self._index
        if index is None:
            batch = batch if self.allocator is None else gpu.pin(batch)
            return Staged(batch if self._device is None else _moved(batch, self._device, False))
        assert self._device
        with self.stopwatch, gpu.on_device(index):
            while len(self._pending) >= _MAX_PENDING_COPIES:
                self._pending.popleft().synchronize()
            batch, copy_stream = gpu.pin(batch), gpu.copy_stream(index)
            for stream in list(_consumer_streams[index]):
                copy_stream.wait_stream(stream)
            results = _Results()
            with gpu.on_stream(copy_stream), results:
                moved = _moved(batch, self._device, non_blocking=True)
            self._pending.append(copy_stream.record_event())
        return Staged(moved, self._pending[-1], results.tensors)

    def hand_over(self, staged: Staged) -> Any:
        """Makes the batch safe to use on the caller's current stream."""
        if self._index is not None:
            stream = self._accelerator.current_stream(self._index)
            _consumer_streams[self._index][stream] = None
            with self.stopwatch:
                stream.wait_event(staged.copied)
                for tensor in staged.tensors:
                    self._accelerator.record_stream(tensor, stream)
        return staged.batch

    def transformed(self, batch: Any) -> tuple[Any, Exception | None]:
        """Returns the batch after the user's transform, or else that transform's error."""
        if self._transform is None:
            return batch, None
        try:
            with self.stopwatch:
                return self._transform(batch), None
        except Exception as error:
            return None, error


def _moved(batch: Any, device: torch.device, non_blocking: bool) -> Any:
    """Returns a copy of the batch's structure, with its tensors on `device`."""
    # Each object is moved once, so a cycle ends and a tensor that occurs twice stays one tensor.
    done: dict[int, Any] = {}
    originals = []  # A mapping may make its values on demand, and their ids would be used again.

    def move(value: Any) -> Any:
        if type(value) in _ATOMS:
            return value
        if id(value) not in done:
            originals.append(value)
            done[id(value)] = value
            done[id(value)] = move_new(value)
        return done[id(value)]

    def move_new(value: Any) -> Any:
        if is_a(value, torch.Tensor | torch.nn.utils.rnn.PackedSequence):
            return value.to(device, non_blocking=non_blocking)
        # `to` is looked up on a container's type, as some containers invent any attribute.
        owner = type(value) if issubclass(type(value), _CONTAINERS) else value
        if callable(optional_attribute(owner, "to")) and not is_a(value, type):
            takes_it = non_blocking and _takes_non_blocking(value.to)
            result = value.to(device, **({"non_blocking": True} if takes_it else {}))
            return value if result is None else result  # Some objects move themselves in place.
        if is_a(value, MutableMapping):
            moved = copy.copy(value)
            for key, item in list(value.items()):
                moved[key] = move(item)
            return moved
        if is_a(value, Mapping):
            return {key: move(item) for key, item in list(value.items())}
        if is_a(value, deque):
            return deque(map(move, value), value.maxlen)
        if is_a(value, list | tuple | set | frozenset):
            items = [move(item) for item in value]
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if not _holds_a_tensor(value):
            return value
        moved = done[id(value)] = copy.copy(value)
        for name, part in data_parts(value, 0):
            object.__setattr__(moved, name.removeprefix("."), move(part))
        return moved

    try:
        return move(batch)
    finally:
        # The two functions refer to each other, and would keep the batch until a collection.
        done.clear()
        originals.clear()


def _takes_non_blocking(to: Callable[..., Any]) -> bool:
    try:
        parameters = inspect.signature(to).parameters
    except ValueError:  # A native function may have no signature.
        return False
    return "non_blocking" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _holds_a_tensor(value: object) -> bool:
    parts = walk(value, "", partial(data_parts, max_items=_MAX_WALKED), 16, _MAX_WALKED)
    return any(is_a(part, torch.Tensor) for _, part in parts)
