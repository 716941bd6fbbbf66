"""Takes tensors and arrays apart into raw bytes and a few numbers, and puts them together again."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rpcloader.payload.buffers.allocators import Bytes, bytes_of
from rpcloader.stored_names import pickled_under, stable_name
from rpcloader.torch_compat import torch_internals

Reduction = tuple[Any, ...]
Storage = torch.Tensor | bytearray


@stable_name
class Buffer(NamedTuple):
    data: Bytes
    # The item size, and the shape in memory order, of floating-point data, for palette coding.
    float_size: int = 0
    shape: tuple[int, ...] = ()
    is_array: bool = False
    # Set if `data` is in palette coding already.
    palette: tuple[int, ...] | None = None


# Such a function sets a buffer aside, and returns the object that stands for it in the pickle.
SetAside = Callable[[Buffer], object]

DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
_BYTE = np.dtype(np.uint8)
_ROW_COMPRESSED = (torch.sparse_csr, torch.sparse_bsr)
_COLUMN_COMPRESSED = (torch.sparse_csc, torch.sparse_bsc)


def is_ordinary(tensor: Any) -> bool:
    """Returns whether this is a plain, strided CPU tensor that needs no gradient."""
    return (
        type(tensor) is torch.Tensor
        and tensor.layout is torch.strided
        and tensor.is_cpu
        and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)
    )


def reduce_tensor(tensor: torch.Tensor, set_aside: SetAside, compact: bool) -> Reduction | None:
    """Returns the tensor's reduction for pickle, or None to leave it to torch's own pickling.

    torch then pickles the tensor's parts, each of which comes back through this function.
    """
    kind = type(tensor)
    if kind is not torch.Tensor:
        if not _is_plain_subclass(kind):
            return None
        plain = torch.Tensor.as_subclass(tensor, torch.Tensor).detach()
        return _rebuild_subclass, (plain, kind, tensor.requires_grad), vars(tensor) or None, *_SET
    if tensor.is_quantized or tensor.is_nested or tensor.is_meta or tensor.is_mkldnn:
        return None
    needs_grad, attributes = tensor.requires_grad, vars(tensor)
    if needs_grad or not tensor.is_cpu:
        tensor = tensor.detach().cpu()
    if tensor.layout is torch.strided:
        reduction = _reduce_strided(tensor, set_aside, needs_grad, compact)
    else:
        reduction = _reduce_sparse(tensor, needs_grad)
    return (*reduction, attributes, *_SET) if attributes else reduction


def _is_plain_subclass(kind: type[torch.Tensor]) -> bool:
    return all(
        name not in vars(base)
        for base in kind.__mro__[: kind.__mro__.index(torch.Tensor)]
        for name in _CUSTOM_PICKLING
    )


_CUSTOM_PICKLING = (
    "__reduce_ex__",
    "__reduce__",
    "__getstate__",
    "__setstate__",
    "__slots__",
    "__torch_dispatch__",
)


@pickled_under("rpcloader.wire.tensors")
def _set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


# These items end a reduction that restores attributes. Tensor.__setstate__ can't do that job.
_SET = (None, None, _set_attributes)


def _reduce_strided(
    tensor: torch.Tensor, set_aside: SetAside, needs_grad: bool, compact: bool
) -> Reduction:
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    shape = in_memory = tuple(tensor.shape)
    size = None
    if not tensor.is_contiguous():
        strides = tensor.stride()
        order = sorted(range(len(shape)), key=strides.__getitem__, reverse=True)
        span = 1 + sum((length - 1) * step for length, step in zip(shape, strides, strict=True))
        if tensor.permute(order).is_contiguous():
            in_memory = tuple(shape[axis] for axis in order)
        elif compact and span < tensor.numel():
            size, in_memory = span * tensor.itemsize, (span,)
        else:
            tensor = tensor.contiguous()
    return rebuild_strided, (
        set_aside(dense_buffer(tensor, in_memory, size)),
        DTYPE_NAMES[tensor.dtype],
        shape,
        tensor.stride(),
        needs_grad,
    )


def dense_buffer(tensor: torch.Tensor, shape: tuple[int, ...], size: int | None = None) -> Buffer:
    dtype = tensor.dtype
    return Buffer(bytes_of(tensor, size), dtype.itemsize * dtype.is_floating_point, shape)


@pickled_under("rpcloader.wire.tensors")
def rebuild_strided(
    data: Storage,
    dtype_name: str,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    needs_grad: bool,
) -> torch.Tensor:
    dtype = _DTYPES[dtype_name]
    if not len(data):
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
    else:
        flat = torch.frombuffer(data, dtype=dtype) if type(data) is bytearray else data
        assert isinstance(flat, torch.Tensor)
        # detach() gives a tensor in its own right, not a view, on the very same storage.
        tensor = (flat if flat.dtype is dtype else flat.view(dtype)).as_strided(shape, strides)
        tensor = tensor.detach()
    return tensor.requires_grad_() if needs_grad else tensor


@pickled_under("rpcloader.wire.tensors")
def _rebuild_subclass(
    plain: torch.Tensor, kind: type[torch.Tensor], needs_grad: bool
) -> torch.Tensor:
    tensor = plain.as_subclass(kind)
    tensor.requires_grad = needs_grad
    return tensor


def strided_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Returns the plain tensors that hold a tensor's values. A quantized tensor has none."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        wrapped = (value for value in vars(tensor).values() if isinstance(value, torch.Tensor))
        return [part for inner in wrapped for part in strided_parts(inner)]
    if tensor.is_quantized:
        return []
    if tensor.is_nested:
        return [tensor.values()]
    if tensor.layout is torch.strided:
        return [tensor]
    if tensor.layout in _ROW_COMPRESSED:
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in _COLUMN_COMPRESSED:
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return torch_internals.coo_parts(tensor)


def _reduce_sparse(tensor: torch.Tensor, needs_grad: bool) -> Reduction:
    layout, parts = tensor.layout, strided_parts(tensor)
    coalesced = layout is torch.sparse_coo and tensor.is_coalesced()
    name = str(layout).removeprefix("torch.")
    return _rebuild_sparse, (name, parts, tuple(tensor.shape), coalesced, needs_grad)


@pickled_under("rpcloader.wire.tensors")
def _rebuild_sparse(
    layout: str,
    parts: list[torch.Tensor],
    shape: tuple[int, ...],
    coalesced: bool,
    needs_grad: bool,
) -> torch.Tensor:
    options: dict[str, Any] = {"requires_grad": needs_grad, "device": "cpu"}
    # We check the indices ourselves, as torch's check also refuses unsorted ones, which work well.
    options["check_invariants"] = False
    if layout == "sparse_coo":
        for indices, size in zip(parts[0], shape, strict=False):
            _check_indices(indices, size)
        return torch.sparse_coo_tensor(parts[0], parts[1], shape, is_coalesced=coalesced, **options)
    starts, indices, values = parts
    kind, batch_axes = getattr(torch, layout), starts.dim() - 1
    axis = batch_axes + (kind in _ROW_COMPRESSED)
    block = values.shape[axis + 1] if kind in (torch.sparse_bsr, torch.sparse_bsc) else 1
    _check_indices(indices, shape[axis] // block)
    _check_indices(torch.cat([starts, starts.diff()], -1), indices.shape[-1] + 1)
    return torch.sparse_compressed_tensor(starts, indices, values, shape, layout=kind, **options)


def _check_indices(indices: torch.Tensor, size: int) -> None:
    """Refuses indices that would corrupt memory. They may have crossed the network unencrypted."""
    if indices.numel() and not (indices.min() >= 0 and indices.max() < size):
        raise RuntimeError(f"a sparse tensor has an index outside its size of {size}")


def reduce_array(array: NDArray[Any], set_aside: SetAside) -> Reduction | None:
    """A batch may hold thousands of small arrays, so each call here is the quickest of its kind."""
    dtype = array.dtype
    kind = dtype.kind
    if kind not in "biufc" or dtype.metadata or dtype.isbuiltin == 2:
        return None
    transposed = array.flags.fnc  # In Fortran's order, and not in C's as well.
    dense = array.T if transposed else array
    shape, float_size = dense.shape, dtype.itemsize if kind == "f" else 0
    buffer = tuple.__new__(Buffer, (dense.ravel().view(_BYTE), float_size, shape, True, None))
    return _rebuild_array, (set_aside(buffer), dtype.str, shape, transposed)


@pickled_under("rpcloader.wire.tensors")
def _rebuild_array(
    data: Storage, dtype: str, shape: tuple[int, ...], transposed: bool
) -> NDArray[Any]:
    # The quick test of the type comes first, as a batch may hold thousands of small arrays.
    is_tensor = type(data) is not bytearray and isinstance(data, torch.Tensor)
    memory: Any = data
    array: NDArray[Any] = np.ndarray(shape, dtype, bytes_of(memory) if is_tensor else memory)
    return array.T if transposed else array
