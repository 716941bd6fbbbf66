"""A batch of images that a worker has in palette coding from the start, and never as floats."""

from dataclasses import dataclass
from typing import Any

import torch

from rpcloader.payload.buffers import palette
from rpcloader.payload.buffers.allocators import Bytes
from rpcloader.payload.buffers.tensors import (
    DTYPE_NAMES,
    Buffer,
    Reduction,
    SetAside,
    rebuild_strided,
)


@dataclass(eq=False)
class CodedBatch:
    """Is unpickled as a contiguous tensor of `shape`, or with `for_gpu` as an ExpandsOnDevice."""

    data: Bytes
    layout: palette.Layout
    dtype: torch.dtype
    shape: tuple[int, int, int, int]
    for_gpu: bool

    def reduce(self, set_aside: SetAside) -> Reduction:
        _, channels, height, width = self.shape
        if self.for_gpu:
            tables, codes, _ = palette.split(self.layout, self.data)
            values = torch.from_numpy(tables.reshape(-1).view("u1")).view(self.dtype)
            return ExpandsOnDevice, (values, torch.from_numpy(codes).view(self.shape))
        data = set_aside(Buffer(self.data, palette=self.layout))
        strides = channels * height * width, height * width, width, 1
        return rebuild_strided, (data, DTYPE_NAMES[self.dtype], self.shape, strides, False)


@dataclass(eq=False)
class ExpandsOnDevice:
    """Becomes the batch's tensor as the loader moves it, which copies only the codes."""

    # Each channel's 256 values, one channel after the other.
    values: torch.Tensor
    codes: torch.Tensor

    def to(self, device: Any, non_blocking: bool = False) -> torch.Tensor:
        values = self.values.to(device, non_blocking=non_blocking)
        places = self.codes.to(device, non_blocking=non_blocking).int()
        for channel in range(1, places.shape[1]):
            places[:, channel] += channel * palette.TABLE_ENTRIES
        return values.index_select(0, places.view(-1)).view(places.shape)
