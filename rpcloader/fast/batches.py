"""Collates images that came out of one table as their bytes and that table.

That is the palette coding, at a quarter of the size, and the trainer expands it.

The user's code always gets real floats, and may change them. So they are compared with the bytes
before those are sent in their place. Floats that nobody would see are not made: torch's default
`collate_fn` need not stack them, and `ImageFolder` passes its transform's result straight on.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import default_collate

from rpcloader.payload.buffers import palette
from rpcloader.payload.buffers.allocators import Bytes, bytes_of
from rpcloader.payload.buffers.coded_batch import CodedBatch
from rpcloader.payload.buffers.tensors import Buffer
from rpcloader.payload.pickling import Payload
from rpcloader.payload.steps import Serve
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
# A dataset may drop any number of images between two batches, so only the latest are remembered: a
# batch's worth, and as many more as fit in this size. A batch with an older one is sent as floats.
_MAX_REMEMBERED_BYTES = 128 << 20


class _Unexpanded:
    """Stands for a tensor in an `ImageFolder`'s sample."""

    def __init__(self, image: "CodedImage") -> None:
        self.image = image


class BatchCoder:
    """Codes one request's result, having heard of each image that a pipeline has ended with."""

    def __init__(
        self, loader: Serve, is_stream: bool, allocate: Callable[[int], Bytes], max_bytes: int
    ) -> None:
        self._collate_fn, self._for_gpu = loader.collate_fn, loader.for_gpu
        self._allocate, self._max_bytes = allocate, max_bytes
        # A stream's checksums are of the floats, as they must be the same on every node.
        self._skips_floats = (
            loader.batched and loader.collate_fn is default_collate and not is_stream
        )
        self._thread = threading.get_ident()
        self._batch_size = loader.batch_size or 0
        # The images so far of this batch, each with the id of the tensor that it became.
        self._made: deque[tuple[int, CodedImage]] = deque()
        self._made_bytes = 0
        # The images of the last batch. An id that has been used again fails the comparison.
        self._last_batch: list[CodedImage] = []
        self._by_id: dict[int, CodedImage] = {}
        self._has_unexpanded = False

    def sample_of(self, image: "CodedImage", compose: object, caller: FrameType) -> Any:
        is_ours = self._skips_floats and threading.get_ident() == self._thread
        if is_ours and _is_passed_on(compose, caller):
            self._has_unexpanded = True
            return _Unexpanded(image)
        tensor = image.expand()
        self._made.append((id(tensor), image))
        self._made_bytes += image.planes.data.nbytes
        while self._made_bytes > _MAX_REMEMBERED_BYTES and len(self._made) > self._batch_size:
            self._made_bytes -= self._made.popleft()[1].planes.data.nbytes
        return tensor

    def collate(self, samples: Any) -> Any:
        made, self._made, self._made_bytes = list(self._made), deque(), 0
        if self._skips_floats:
            self._by_id = dict(made)
            return self._collate_coded(samples)
        self._last_batch = [image for _, image in made]
        return self._collate_fn(samples)

    def _collate_coded(self, samples: Any) -> Any:
        """What `default_collate` gives, with a `CodedBatch` for each field that can be one."""
        coded = {}
        if (self._by_id or self._has_unexpanded) and type(samples) is list and samples:
            is_usual = torch_internals.collates_as_usual()
            if is_usual and self._by_id and (whole := self._code(samples)):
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
            image = value.image if type(value) is _Unexpanded else self._by_id.get(id(value))
            if image is None:
                return None
            images.append(image)
        layout, ((width, height), table) = self._layout_of(images), images[0][1:]
        pairs = zip(column, images, strict=True)
        if not (
            layout
            and table.stacks_plainly()
            and all(type(value) is _Unexpanded or image.equals(value) for value, image in pairs)
        ):
            return None
        shape = len(images), table.channels, height, width
        return CodedBatch(self._write(images, layout), layout, table.dtype, shape, self._for_gpu)

    def recode(self, payload: Payload) -> Payload:
        """The same result, with each stack of the last batch's images in palette coding."""
        if not self._last_batch:
            return payload
        return Payload(payload.head, list(map(self._recoded, payload.buffers)), payload.classes)

    def _recoded(self, buffer: Buffer) -> Buffer:
        images = self._last_batch[-buffer.shape[0] :] if len(buffer.shape) == 4 else []
        layout = self._layout_of(images) if images else None
        if not layout or layout[:3] != (buffer.float_size, *buffer.shape[:2]):
            return buffer
        if len(buffer.data) != palette.decoded_size(layout):
            return buffer
        start, step = buffer.data.__array_interface__["data"][0], len(buffer.data) // len(images)
        if not all(image.is_at(start + row * step) for row, image in enumerate(images)):
            return buffer
        return Buffer(self._write(images, layout), is_array=buffer.is_array, palette=layout)

    def _layout_of(self, images: "list[CodedImage]") -> palette.Layout | None:
        """None unless the images can be stacked, and coding them pays."""
        (width, height), table = images[0].size, images[0].table
        layout = table.dtype.itemsize, len(images), table.channels, width * height, 0
        is_codable = (
            all(image.table is table and image.size == (width, height) for image in images)
            and table.dtype.is_floating_point
            and palette.pays(layout)
            and palette.decoded_size(layout) <= self._max_bytes
        )
        return layout if is_codable else None

    def _write(self, images: "list[CodedImage]", layout: palette.Layout) -> Bytes:
        data = self._allocate(palette.coded_size(layout))
        tables, codes, _ = palette.split(layout, data)
        tables[:] = bytes_of(images[0].table.values).view(tables.dtype).reshape(tables.shape)
        for row, image in zip(codes.reshape(len(images), -1), images, strict=True):
            row[:] = image.planes.data
        return data


_coder: BatchCoder | None = None


@contextlib.contextmanager
def coding(host: DatasetHost, coder: BatchCoder) -> Iterator[None]:
    """Has `coder` hear of the images that `host` makes meanwhile, and collate them."""
    global _coder
    _coder, host.collate_instead = coder, coder.collate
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
