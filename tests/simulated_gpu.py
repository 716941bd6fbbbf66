"""A stand-in for a GPU, which is as lazy and as eager to reuse memory as torch may be.

Work on a stream runs only when something waits for it. Device memory is cached by the stream that
asked for it, and reused at once. Pinned blocks are rounded up to a power of two, cached by size,
and reused once every copy that is known to read them has run. So memory that is reused too early
gives wrong values.
"""

import contextlib
import threading
import weakref
from collections import defaultdict, deque

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from rpcloader.trainer.remote_loader.accelerator import Accelerator

POISON = 0xAB


class Event:
    def __init__(self, stream):
        self._stream, self._position = stream, stream.queued

    @property
    def is_done(self):
        return self._stream.queued - len(self._stream.work) >= self._position

    def synchronize(self):
        while not self.is_done:
            self._stream.work[0]()
            self._stream.work.popleft()


class Stream:
    def __init__(self):
        self.work, self.queued = deque(), 0

    def launch(self, operation):
        self.work.append(operation)
        self.queued += 1

    def record_event(self):
        return Event(self)

    def wait_event(self, event):
        self.launch(event.synchronize)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())


class _Copies(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.to and str(args[-1]).startswith("cuda"):
            return self._gpu.upload(args[0], (kwargs or {}).get("non_blocking", False))
        return function(*args, **kwargs or {})


class SimulatedGpu(Accelerator):
    def __init__(self):
        super().__init__()
        self.pinned_bytes = self.reserved_bytes = self.overlapped_copies = self.recorded = 0
        # The devices that have been given a context.
        self.contexts = set()
        self._device, self._current = 0, defaultdict(Stream)
        self._lock = threading.RLock()
        # Free blocks: pinned ones by size, with the copies that read them; others by stream too.
        self._free_pinned, self._free_on_device = defaultdict(list), defaultdict(list)
        # Blocks in use, by their address.
        self._pinned, self._on_device = {}, {}

    def can_pin(self):
        return True

    def has_cuda(self):
        return True

    def current_index(self):
        return self._device

    def current_stream(self, index):
        return self._current[index]

    def record_stream(self, tensor, stream):
        """Only counts, so that the tests hold for tensors that the loader never sees."""
        self.recorded += self.is_on_device(tensor)

    def new_stream(self, index):
        return Stream()

    @contextlib.contextmanager
    def on_device(self, index):
        before, self._device = self._device, index
        yield
        self._device = before

    @contextlib.contextmanager
    def on_stream(self, stream):
        before, self._current[self._device] = self._current[self._device], stream
        try:
            with _Copies(self):
                yield
        finally:
            self._current[self._device] = before
            self.contexts.add(self._device)

    def allocate_pinned(self, size, index):
        rounded = 1 << max(size - 1, 0).bit_length()
        with self._lock:
            free = self._free_pinned[rounded]
            ready = [n for n, (_, reads) in enumerate(free) if all(e.is_done for e in reads)]
            block = free.pop(ready[-1])[0] if ready else np.empty(rounded, np.uint8)
            self.pinned_bytes += 0 if ready else rounded
        block.fill(POISON)
        entry = self._pinned[block.ctypes.data] = block, []
        return _lease(block, size, self._pinned, lambda: free.append(entry))

    def pin(self, batch):
        def pinned(tensor):
            if self.is_pinned(tensor) or not tensor.numel():
                return tensor
            room = self.allocate_pinned(tensor.nbytes, 0).view(tensor.dtype).view(tensor.shape)
            return room.copy_(tensor)

        return tree_map_only(torch.Tensor, pinned, batch)

    def is_pinned(self, tensor):
        return tensor.untyped_storage().data_ptr() in self._pinned

    def is_on_device(self, tensor):
        return tensor.untyped_storage().data_ptr() in self._on_device

    def upload(self, tensor, non_blocking):
        stream = self._current[self._device]
        free = self._free_on_device[stream, tensor.nbytes]
        self.reserved_bytes += 0 if free else tensor.nbytes
        block = free.pop() if free else np.full(max(1, tensor.nbytes), POISON, np.uint8)
        self._on_device[block.ctypes.data] = block
        target = _lease(block, tensor.nbytes, self._on_device, lambda: free.append(block))
        target = target.view(tensor.dtype).view(tensor.shape)
        # From ordinary memory, CUDA reads the source before it returns.
        is_async = non_blocking and self._owner_of(tensor) is not None
        source = self._unowned(tensor) if is_async else tensor.clone()
        room = self._unowned(target)
        stream.launch(lambda: room.copy_(source))
        self.overlapped_copies += is_async
        if is_async and self.is_pinned(tensor):  # torch knows a block only by its base address.
            self._pinned[tensor.untyped_storage().data_ptr()][1].append(stream.record_event())
        return target

    def download(self, batch, index=0):
        """Copies that are filled only when the current stream gets to it: a kernel's view."""

        def downloaded(tensor):
            assert self.is_on_device(tensor)
            source, result = self._unowned(tensor), torch.empty_like(tensor)
            self._current[index].launch(lambda: result.copy_(source))
            return result

        return tree_map_only(torch.Tensor, downloaded, batch)

    def synchronize(self):
        for stream in (*self._current.values(), *self._copy_streams.values()):
            stream.record_event().synchronize()

    def _owner_of(self, tensor):
        blocks = [block for block, _ in self._pinned.copy().values()]
        blocks += self._on_device.copy().values()
        inside = (b for b in blocks if 0 <= tensor.data_ptr() - b.ctypes.data < len(b))
        return next(inside, None)

    def _unowned(self, tensor):
        """The same memory, as the device sees it: without keeping the tensor alive."""
        block = self._owner_of(tensor)
        start = tensor.data_ptr() - block.ctypes.data
        flat = torch.from_numpy(block[start : start + tensor.nbytes]).view(tensor.dtype)
        return flat.as_strided(tensor.shape, tensor.stride())


def _lease(block, size, in_use, give_back):
    lease = block[:size]
    weakref.finalize(lease, lambda: (in_use.pop(block.ctypes.data), give_back()))
    return torch.from_numpy(lease)
