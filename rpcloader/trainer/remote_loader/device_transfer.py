"""Pinned memory, and copies to the training device that overlap with its work."""

import copy
import inspect
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from rpcloader.errors import warn_user
from rpcloader.payload.allocators import Allocator
from rpcloader.payload.object_graph import Parts, data_parts, is_a, optional_attribute, walk
from rpcloader.trainer.remote_loader import accelerator as accelerators
from rpcloader.trainer.remote_loader.accelerator import Event, Stream

_ATOMS = (str, bytes, int, float, type(None))
_MAX_WALKED = 100_000
# Each copy that has yet to finish holds a batch of pinned memory.
_MAX_PENDING_COPIES = 2

# By device, the streams that batches have been handed over on.
_consumer_streams: defaultdict[int, dict[Stream, None]] = defaultdict(dict)


class Staged(NamedTuple):
    batch: Any
    tensors: tuple[torch.Tensor, ...] = ()
    copied: Event | None = None


class DeviceTransfer:
    """Moves batches to the device in two stages, so that a copy can start a batch early.

    For CUDA, batches are allocated and filled on the device's copy stream. That first waits for all
    work so far on the streams that use them, so it never overwrites a freed batch too early. This
    holds for tensors inside any object. Those that can be found also get `record_stream`, as torch
    may unmap their memory (expandable segments) or give it to another stream (cudaMallocAsync).
    """

    def __init__(
        self, device: torch.device | None, transform: Callable[[Any], Any] | None, pin: bool
    ) -> None:
        self._transform = transform
        # On CUDA calls and the transform. They wait for the trainer's earlier steps, not for data.
        self.spent_s = 0.0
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
            return Staged(batch) if self._device is None else _moved(batch, self._device, False)
        assert self._device
        with self._timed(), gpu.on_device(index):
            while len(self._pending) >= _MAX_PENDING_COPIES:
                self._pending.popleft().synchronize()
            batch, copy_stream = gpu.pin(batch), gpu.copy_stream(index)
            for stream in list(_consumer_streams[index]):
                copy_stream.wait_stream(stream)
            with gpu.on_stream(copy_stream):
                moved = _moved(batch, self._device, non_blocking=True)
            self._pending.append(copy_stream.record_event())
        return moved._replace(copied=self._pending[-1])

    def hand_over(self, staged: Staged) -> Any:
        """Makes the batch safe to use on the caller's current stream."""
        if self._index is not None:
            stream = self._accelerator.current_stream(self._index)
            _consumer_streams[self._index][stream] = None
            with self._timed():
                stream.wait_event(staged.copied)
                for tensor in staged.tensors:
                    self._accelerator.record_stream(tensor, stream)
        return staged.batch

    def transformed(self, batch: Any) -> tuple[Any, Exception | None]:
        """The batch after the user's transform, or that transform's error."""
        if self._transform is None:
            return batch, None
        try:
            with self._timed():
                return self._transform(batch), None
        except Exception as error:
            return None, error

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.spent_s += time.perf_counter() - started


def _moved(batch: Any, device: torch.device, non_blocking: bool) -> Staged:
    """A copy of the batch's structure, with its tensors on `device`."""
    # Keeps cycles finite, and a tensor that occurs twice one tensor.
    done: dict[int, Any] = {}
    originals = []  # A mapping may make its values on demand, and their ids would be used again.
    tensors: list[torch.Tensor] = []

    def move(value: Any) -> Any:
        if type(value) in _ATOMS:
            return value
        if id(value) not in done:
            originals.append(value)
            done[id(value)] = value
            done[id(value)] = move_new(value)
        return done[id(value)]

    def noted(moved: Any) -> Any:
        tensors.extend(_tensors_in(moved))
        return moved

    def move_new(value: Any) -> Any:
        if is_a(value, torch.Tensor | torch.nn.utils.rnn.PackedSequence):
            return noted(value.to(device, non_blocking=non_blocking))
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
        if callable(to := optional_attribute(value, "to")) and not is_a(value, type):
            options = {"non_blocking": True} if non_blocking and _takes_non_blocking(to) else {}
            result = to(device, **options)
            return noted(value if result is None else result)  # Some move themselves in place.
        if next(_tensors_in(value), None) is None:
            return value
        moved = done[id(value)] = copy.copy(value)
        for name, part in data_parts(value, 0):
            object.__setattr__(moved, name.removeprefix("."), move(part))
        return moved

    try:
        return Staged(move(batch), tuple(tensors))
    finally:
        # The functions above refer to each other, and would keep the batch until a collection.
        done.clear()
        originals.clear()
        tensors.clear()


def _takes_non_blocking(to: Callable[..., Any]) -> bool:
    try:
        parameters = inspect.signature(to).parameters
    except ValueError:  # It is not written in Python.
        return False
    return "non_blocking" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    def parts_of(obj: object) -> Parts:
        return (part for part in data_parts(obj, _MAX_WALKED) if type(part[1]) not in _ATOMS)

    parts = walk(value, "", parts_of, 16, _MAX_WALKED)
    return (part for _, part in parts if is_a(part, torch.Tensor))
