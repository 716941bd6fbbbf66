"""The loader's calls to the GPU, in one class so that tests can use a simulated GPU."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch

from rpcloader.payload.buffers.tensors import strided_parts
from rpcloader.torch_compat import torch_internals


class Event(Protocol):
    def synchronize(self) -> None: ...


class DeviceStream(Protocol):
    """A queue of work on the device, as in torch.cuda."""

    def record_event(self) -> Any: ...
    def wait_event(self, event: Any) -> None: ...
    def wait_stream(self, stream: Any) -> None: ...


class Accelerator:
    """Calls torch. Pinning works on any accelerator, and overlapped copies only on CUDA."""

    def __init__(self) -> None:
        self._copy_streams: dict[int, DeviceStream] = {}

    def can_pin(self) -> bool:
        kind = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
        return bool(kind and kind.type != "mps")

    def has_cuda(self) -> bool:
        return torch.cuda.is_available()

    def current_index(self) -> int:
        return torch.accelerator.current_device_index()

    def allocate_pinned(self, size: int, index: int) -> torch.Tensor:
        # This runs on the I/O thread. With its default device, each rank would open GPU 0.
        if torch.accelerator.current_device_index() != index:
            torch.accelerator.set_device_index(index)
        # Only torch's own allocator delays a block's reuse until the copies from it have finished.
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def pin(self, batch: Any) -> Any:
        return torch_internals.pin(batch)

    def on_device(self, index: int) -> AbstractContextManager[object]:
        return torch.cuda.device(index)

    def on_stream(self, stream: Any) -> AbstractContextManager[object]:
        """Use this inside `on_device`. Otherwise its exit opens a context on the default device."""
        return torch.cuda.stream(stream)

    def current_stream(self, index: int) -> DeviceStream:
        return torch.cuda.current_stream(index)

    def record_stream(self, tensor: torch.Tensor, stream: Any) -> None:
        for part in strided_parts(tensor) if tensor.is_cuda else ():
            part.record_stream(stream)

    def new_stream(self, index: int) -> DeviceStream:
        return torch.cuda.Stream(index)  # type: ignore[no-untyped-call]

    def copy_stream(self, index: int) -> DeviceStream:
        """Returns the device's one copy stream. torch caches memory per stream, so it is reused."""
        if index not in self._copy_streams:
            self._copy_streams[index] = self.new_stream(index)
        return self._copy_streams[index]


accelerator = Accelerator()
