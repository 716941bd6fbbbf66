import collections
import dataclasses
import pickle
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision import tv_tensors

from rpcloader.introspection.object_graph import find_unpicklable
from rpcloader.payload import exceptions, pickling
from rpcloader.payload.buffers.allocators import Recycler, bytes_of
from rpcloader.payload.buffers.tensors import strided_parts

Pair = collections.namedtuple("Pair", "left right")
DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn),
    *(torch.complex64, torch.complex128),
]


@dataclasses.dataclass
class Box:
    content: object


def inline(obj):
    parcel = pickling.pack_result(obj).inline()
    return pickling.unpack_result(parcel.head, parcel.buffers)


def pulled(obj):
    packed = pickling.pack_result(obj)
    buffers = [torch.from_numpy(buffer.data.copy()) for buffer in packed.buffers]
    return pickling.unpack_result(packed.head, buffers)


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(0, 4), max_size=4))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    tensor = torch.randint(0, 100, shape, generator=generator).to(draw(st.sampled_from(DTYPES)))
    tensor = tensor.permute(draw(st.permutations(range(len(shape))))) if shape else tensor
    views = [lambda t: t, lambda t: t.expand(2, *t.shape), torch.conj]
    views += [lambda t: t[::2], lambda t: t[1:], lambda t: t[..., :1]] if shape else []
    return draw(st.sampled_from(views))(tensor)


@given(tensors(), st.sampled_from([inline, pulled]), st.booleans())
def test_any_tensor_arrives_equal_and_writable(tensor, send, nested):
    got = send(Box(tensor)).content if nested else send([tensor])[0]
    assert (got.dtype, got.shape) == (tensor.dtype, tensor.shape)
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    assert torch.equal(got.to(wide), tensor.to(wide))
    got.copy_(got.clone()).detach_()


@pytest.mark.parametrize("send", [inline, pulled])
@pytest.mark.parametrize(
    "array",
    [
        np.arange(12.0).reshape(3, 4),
        np.arange(12).reshape(3, 4).T,
        np.arange(24, dtype=">i2").reshape(4, 6)[::2, 1::2],
        np.array(3.5, np.float16),
        np.empty((0, 3), bool),
        np.broadcast_to(np.arange(3), (2, 3)),
        np.array(["a", "bc"]),
        np.array([1, "x"], object),
        np.zeros(2, [("a", "i4"), ("b", "f8")]),
        np.array(["2020-01-01"], "datetime64[D]"),
    ],
)
def test_any_array_arrives_equal_and_writable(array, send):
    got = send(array)
    assert (got.dtype, got.shape, got.flags.writeable) == (array.dtype, array.shape, True)
    assert np.array_equal(got, array)


@pytest.mark.filterwarnings("ignore:Sparse .* support is in beta")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_sparse_tensors_keep_their_layout(layout):
    sparse = torch.eye(4).to_sparse(layout=layout)
    got = pulled(sparse)
    assert got.layout is layout
    assert torch.equal(got.to_dense(), torch.eye(4))


def test_sparse_indices_altered_on_the_way_are_refused():
    packed = pickling.pack_result(torch.eye(4).to_sparse()).inline()
    packed.buffers[0][:8] = (1 << 40).to_bytes(8, "little")
    with pytest.raises(RuntimeError, match="outside its size"):
        pickling.unpack_result(packed.head, packed.buffers)


def test_tensors_keep_what_else_they_carry():
    tagged = torch.ones(2)
    tagged.origin = "here"
    boxes = tv_tensors.BoundingBoxes([[0, 0, 1, 1]], format="XYXY", canvas_size=(4, 4))
    last = torch.rand(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    parameter = torch.nn.Parameter(torch.ones(2))
    got = pulled([tagged, tagged, boxes, last, parameter, torch.ones(1, requires_grad=True)])
    assert got[0].origin == "here" and got[0] is got[1]
    assert type(got[2]) is tv_tensors.BoundingBoxes and got[2].canvas_size == (4, 4)
    assert got[3].is_contiguous(memory_format=torch.channels_last) and torch.equal(got[3], last)
    assert type(got[4]) is torch.nn.Parameter and got[5].requires_grad


@pytest.mark.parametrize(
    "kind", [list, tuple, Pair._make, lambda v: dict(zip("ab", v, strict=True))]
)
def test_containers_keep_their_type(kind):
    batch = kind([torch.ones(2), torch.zeros(1)])
    assert type(inline(batch)) is type(batch)
    torch.testing.assert_close(inline(batch), batch)


def test_a_view_sends_only_its_visible_bytes_and_none_through_pickle():
    packed = pickling.pack_result(Box([torch.zeros(1000, 1000)[:, 7], np.zeros((1000, 100))[3]]))
    assert [len(buffer.data) for buffer in packed.buffers] == [4000, 800]
    assert len(packed.head) < 400


def test_an_uploaded_sliding_window_is_not_blown_up():
    windows = torch.arange(1000.0).unfold(0, 100, 1)
    packed = pickling.pack_request(windows).inline()
    assert len(packed.buffers[0]) == 4000
    assert torch.equal(pickling.unpack_request(packed.head, packed.buffers), windows)


def test_other_libraries_buffers_stay_inside_the_pickle():
    packed = pickling.pack_result([pickle.PickleBuffer(b"anything"), torch.ones(1)])
    assert b"anything" in packed.head and len(packed.buffers) == 1


def test_a_block_is_reused_only_after_its_last_view_is_gone():
    allocate = Recycler(1 << 30)
    first = allocate(1 << 20)
    address, view = first.data_ptr(), bytes_of(first)[10:]
    del first
    other = allocate(1 << 20)
    assert other.data_ptr() != address
    del view
    assert allocate(1 << 20).data_ptr() == address


def test_the_attribute_that_will_not_pickle_is_named():
    culprit = find_unpicklable(
        Box({"a": [1, Pair(2, threading.Lock())]}), "ds", pickling.pack_request
    )
    assert culprit == "ds.content['a'][1].right (a lock)"


class Fussy(Exception):
    def __init__(self, code, *, path):
        super().__init__(f"{code} at {path}")
        self.code, self.lock = code, threading.Lock()


@pytest.mark.parametrize(
    "error", [Fussy(7, path="x"), FileNotFoundError(2, "gone", "f.jpg"), KeyError("\udc80")]
)
def test_exceptions_keep_their_type_and_text(error):
    got = exceptions.restore(exceptions.capture(error), "node:1", "python", "in a test")
    assert (type(got), str(got)) == (type(error), str(error))
    assert getattr(got, "code", None) == getattr(error, "code", None)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr])
def test_compressed_sparse_indices_need_not_be_sorted_but_must_be_in_range(layout):
    def sent(indices):
        values = torch.ones(3, 2, 2) if layout is torch.sparse_bsr else torch.ones(3)
        size = (4, 4) if layout is torch.sparse_bsr else (2, 2)
        tensor = torch.sparse_compressed_tensor([0, 2, 3], indices, values, size, layout=layout)
        return tensor, inline(tensor)

    original, arrived = sent([1, 0, 1])
    assert torch.equal(arrived.to_dense(), original.to_dense())
    with pytest.raises(RuntimeError, match="outside its size"):
        sent([2, 0, 1])


@pytest.mark.filterwarnings("ignore:.*(prototype stage|beta state)")
def test_the_plain_tensors_inside_any_other_are_found():
    rows = [torch.ones(2, 3), torch.ones(1, 3)]
    nested, jagged = (
        torch.nested.nested_tensor(rows, layout=k) for k in (torch.strided, torch.jagged)
    )
    coo, csr = rows[0].to_sparse(), rows[0].to_sparse_csr()
    for tensor, inside in [
        (rows[0], [rows[0]]),
        (nested, [nested[1]]),
        (jagged, [jagged.values(), jagged.offsets()]),
        (coo, [coo.indices(), coo.values()]),
        (csr, [csr.crow_indices(), csr.col_indices(), csr.values()]),
    ]:
        found, expected = (
            {part.untyped_storage().data_ptr() for part in parts}
            for parts in (strided_parts(tensor), inside)
        )
        assert found == expected


def test_code_from_another_version_of_python_is_refused(monkeypatch):
    payload = pickling.pack_request(lambda: 7)
    assert pickling.unpack_request(payload.head, [])() == 7
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="another minor version"):
        patch.setattr("sys.version_info", (3, 99, 0))
        pickling.unpack_request(payload.head, [])
