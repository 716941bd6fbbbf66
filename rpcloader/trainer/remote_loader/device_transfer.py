"""Pinned memory, and copies to the training device that overlap with its work."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch

from rpcloader.errors import warn_user
from rpcloader.payload.allocators import Allocator


def pinned_allocator(warn: bool, device_index: int | None) -> Allocator | None:
    """None where there is no accelerator that can pin."""
    accelerator = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
    if not accelerator or accelerator.type == "mps":
        if warn:
            warn_user(
                "'pin_memory' argument is set as true but no accelerator is found that can use "
                "pinned memory, so batches arrive in ordinary memory."
            )
        return None
    index = torch.accelerator.current_device_index() if device_index is None else device_index

    def allocate(size: int) -> torch.Tensor:
        # On the I/O thread, whose default device would get a context on GPU 0 from every rank.
        if torch.accelerator.current_device_index() != index:
            torch.accelerator.set_device_index(index)
        # torch's own allocator: only it delays a block's reuse until copies from it have finished.
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    return allocate


def _map(batch: Any, leaf: Callable[[Any], Any]) -> Any:
    """`leaf` applied to the tensors in plain containers, and to other objects that have `to`."""
    if isinstance(batch, torch.Tensor | torch.nn.utils.rnn.PackedSequence):
        return leaf(batch)
    if isinstance(batch, MutableMapping):
        mapped = copy.copy(batch)
        for key, value in batch.items():
            mapped[key] = _map(value, leaf)
        return mapped
    if isinstance(batch, Mapping):
        return {key: _map(value, leaf) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        items = [_map(item, leaf) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if callable(getattr(batch, "to", None)):
        return leaf(batch)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        instance = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(instance, field.name, _map(getattr(batch, field.name), leaf))
        return instance
    return batch


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided


class Staged(NamedTuple):
    batch: Any
    copied: "torch.cuda.Event | None" = None


class DeviceTransfer:
    """Moves batches to the device in two stages, so that a copy can start a batch early."""

    def __init__(self, device: torch.device | None, transform: Callable[[Any], Any] | None) -> None:
        self._transform = transform
        self._side_stream: torch.cuda.Stream | None = None
        if device is not None and device.type == "cuda":
            if not torch.cuda.is_available():
                raise RuntimeError(
                    f"device={str(device)!r} was asked for, but CUDA is not available here. Use "
                    'device="cpu", or check the driver and CUDA_VISIBLE_DEVICES.'
                )
            if device.index is None:
                device = torch.device("cuda", torch.cuda.current_device())
            self._side_stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._device = device

    @property
    def works_ahead(self) -> bool:
        return self._side_stream is not None

    @property
    def cuda_index(self) -> int | None:
        return self._device.index if self._device and self.works_ahead else None

    def stage(self, batch: Any) -> Staged:
        """Starts the copy, without waiting for the device's other work."""
        if self._side_stream is None:
            return Staged(batch)
        with torch.cuda.stream(self._side_stream):
            moved = _map(
                batch, lambda v: v.to(self._device, non_blocking=True) if _is_dense(v) else v
            )
        return Staged(moved, self._side_stream.record_event())

    def finish(self, staged: Staged) -> Any:
        batch = staged.batch
        if staged.copied is not None:
            torch.cuda.current_stream(self._device).wait_event(staged.copied)
        if self._device is not None:
            batch = _map(batch, self._hand_over)
        return batch if self._transform is None else self._transform(batch)

    def _hand_over(self, value: Any) -> Any:
        if self._side_stream is None or not _is_dense(value):
            return value.to(self._device)
        # Allocated on the side stream, it could otherwise be reused while this one still reads it.
        value.record_stream(torch.cuda.current_stream(self._device))
        return value
