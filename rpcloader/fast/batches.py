"""Collates images that came out of one table as their bytes and that table.

That is the palette coding, at a quarter of the size, and the trainer expands it. It is used only
with torch's default `collate_fn`, since any other would want to see the floats.

A dataset's own code gets real tensors. Each is compared with its bytes before those are sent in
its place, as that code may have changed it. `ImageFolder` is known to pass its transform's result
straight on, so there the floats are never made.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import default_collate

from rpcloader.payload.buffers import palette
from rpcloader.payload.buffers.allocators import Bytes, bytes_of
from rpcloader.payload.buffers.coded_batch import CodedBatch
from rpcloader.torch_compat import torch_internals
from rpcloader.usercode.loading.dataset_host import DatasetHost

if TYPE_CHECKING:
    from rpcloader.fast.tables import CodedImage

_FOLDER = ("torchvision.datasets.folder", "__getitem__")
# Each of these functions returns what it gets from the one that it calls, without a look at it.
_PASSING_ON = {
    ("torch.nn.modules.module", "_call_impl"),
    ("torch.nn.modules.module", "_wrapped_call_impl"),
}
_WRAPPERS = ("torch.utils.data.dataset", "__getitem__")
_UNCHANGING = (torch.utils.data.Subset, torch.utils.data.ConcatDataset)


class _Unexpanded:
    """Stands for a tensor in an `ImageFolder`'s sample."""

    def __init__(self, image: "CodedImage") -> None:
        self.image = image


class BatchCoder:
    """Collates one batch, having heard of each image that a pipeline has ended with."""

    def __init__(self, allocate: Callable[[int], Bytes], max_bytes: int, for_gpu: bool) -> None:
        self._allocate, self._max_bytes, self._for_gpu = allocate, max_bytes, for_gpu
        self._thread = threading.get_ident()
        # By the id of the tensor that each became. An id that is used again fails the comparison.
        self._images: dict[int, CodedImage] = {}
        self._has_unexpanded = False

    def sample_of(self, image: "CodedImage", compose: object, caller: FrameType) -> Any:
        if threading.get_ident() == self._thread and _is_passed_on(compose, caller):
            self._has_unexpanded = True
            return _Unexpanded(image)
        tensor = image.expand()
        self._images[id(tensor)] = image
        return tensor

    def collate(self, samples: Any) -> Any:
        """What `default_collate` gives, with a `CodedBatch` for each field that can be one."""
        coded = {}
        if (self._images or self._has_unexpanded) and type(samples) is list and samples:
            is_usual = torch_internals.collates_as_usual()
            if is_usual and self._images and (whole := self._code(samples)):
                return whole
            for field in _fields_of(samples) if is_usual else ():
                if batch := self._code([sample[field] for sample in samples]):
                    coded[field] = batch
            if coded or self._has_unexpanded:
                samples = [_without(sample, coded) for sample in samples]
        collated = default_collate(samples)
        for field, batch in coded.items():
            collated[field] = batch
        return collated

    def _code(self, column: list[Any]) -> CodedBatch | None:
        images = []
        for value in column:
            image = value.image if type(value) is _Unexpanded else self._images.get(id(value))
            if image is None:
                return None
            images.append(image)
        (width, height), table = images[0].size, images[0].table
        layout = table.dtype.itemsize, len(images), table.channels, width * height, 0
        if not (
            all(image.table is table and image.size == (width, height) for image in images)
            and table.dtype.is_floating_point
            and table.stacks_plainly()
            and palette.pays(layout)
            and palette.decoded_size(layout) <= self._max_bytes
            and all(
                type(value) is _Unexpanded or image.equals(value)
                for value, image in zip(column, images, strict=True)
            )
        ):
            return None
        data = self._allocate(palette.coded_size(layout))
        tables, codes, _ = palette.split(layout, data)
        tables[:] = bytes_of(table.values).view(tables.dtype).reshape(tables.shape)
        for row, image in zip(codes.reshape(len(images), -1), images, strict=True):
            row[:] = image.planes.data
        shape = len(images), table.channels, height, width
        return CodedBatch(data, layout, table.dtype, shape, self._for_gpu)


_coder: BatchCoder | None = None


@contextlib.contextmanager
def coding(host: DatasetHost, allocate: Callable[[int], Bytes], max_bytes: int) -> Iterator[None]:
    """Has `host` code the images of the one batch that it makes meanwhile, where it can."""
    global _coder
    loader = host.loader
    if loader and loader.batched and loader.collate_fn is default_collate:
        _coder = BatchCoder(allocate, max_bytes, loader.for_gpu)
        host.collate_instead = _coder.collate
    try:
        yield
    finally:
        _coder = host.collate_instead = None


def sample_of(image: "CodedImage", compose: object, caller: FrameType) -> Any:
    """What `compose`, whose last steps gave `image`, should return to `caller`."""
    coder = _coder
    return coder.sample_of(image, compose, caller) if coder else image.expand()


def _where(frame: FrameType) -> tuple[object, str]:
    return frame.f_globals.get("__name__"), frame.f_code.co_name


def _is_passed_on(compose: object, caller: FrameType) -> bool:
    """Whether `compose` is the transform of an `ImageFolder` that the worker itself is reading."""
    frame: Any = caller
    while _where(frame) in _PASSING_ON:
        frame = frame.f_back
    if _where(frame) != _FOLDER:
        return False
    folder = frame.f_locals.get("self")
    if folder.transform is not compose or compose in (folder.target_transform, folder.loader):
        return False
    frame = frame.f_back
    while _where(frame) == _WRAPPERS and type(frame.f_locals["self"]) in _UNCHANGING:
        frame = frame.f_back
    return frame.f_code is DatasetHost.get_item.__code__


def _fields_of(samples: list[Any]) -> list[Any]:
    """The positions or keys of the samples' fields, if all are the same plain container."""
    first = samples[0]
    if type(first) not in (tuple, list, dict):
        return []
    fields = list(first) if type(first) is dict else list(range(len(first)))
    is_alike = all(
        type(sample) is type(first)
        and len(sample) == len(first)
        and (type(first) is not dict or sample.keys() == first.keys())
        for sample in samples
    )
    return fields if is_alike else []


def _without(sample: Any, coded: dict[Any, CodedBatch]) -> Any:
    """The sample with a stand-in for each coded field, and real tensors in the others."""

    def field(key: Any, value: Any) -> Any:
        return "" if key in coded else value.image.expand() if type(value) is _Unexpanded else value

    if type(sample) is dict:
        return {key: field(key, value) for key, value in sample.items()}
    if type(sample) in (tuple, list):
        return type(sample)(field(*each) for each in enumerate(sample))
    return sample
