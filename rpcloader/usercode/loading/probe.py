"""Fingerprints a few samples, so that the trainer can compare replicas of a dataset."""

import dataclasses
import os
import reprlib
import time
import zlib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, default_convert

from rpcloader.net.messages import Fingerprint, SampleField
from rpcloader.payload.comparison.checksums import digest_if_possible
from rpcloader.payload.object_graph import data_parts, is_a
from rpcloader.payload.requests import Probe
from rpcloader.torch_compat.lengths import length_of
from rpcloader.torch_compat.seeding import derive_seed, plain_number, seed_as_worker
from rpcloader.usercode.loading.dataset_host import DatasetHost

# Slow samples are compared in smaller numbers, so that they don't hold up the start.
_TIME_BUDGET_S = 1.0
_BASE_SEED = derive_seed("probing worker") >> 1
_MAX_DEPTH = 8
_MAX_FIELDS = 500
_MAX_PATH_CHARACTERS = 1024
# Larger arrays of bytes are pixels, which two versions of a decoder may round differently.
_MAX_LABEL_BYTES = 16
# Where 64-bit Linux puts a process's objects.
_ADDRESSES = range(1 << 46, 1 << 48, 8)


def fingerprint(host: DatasetHost, probe: Probe) -> Fingerprint:
    assert host.loader
    workers = host.loader.num_workers or 1 + probe.warm_up
    worker = min(probe.warm_up, workers - 1)
    seed_as_worker(_BASE_SEED, worker)
    host.start_worker(worker, workers, _BASE_SEED + worker)
    length, keys = length_of(host.dataset), probe.keys
    if probe.spread and length:
        # The golden ratio scatters them, so that they don't fall in step with the classes.
        spread = (int(length * (n * 0.618034 % 1)) for n in range(1, len(keys) + 1))
        keys = list(dict.fromkeys(spread))
    if probe.warm_up:
        _load(host, keys[-1], derive_seed("warm-up"), "", Fingerprint(length, {}))
    result = Fingerprint(length, {})
    deadline = time.monotonic() + _TIME_BUDGET_S
    for place, key in enumerate(keys):
        name = repr(key) if type(key) in (int, str) else f"number {place} of the probed ones"
        # A seed for each, so that a transform which is applied by chance shows in some of them.
        _load(host, key, derive_seed("probe", place), _text(name), result)
        if time.monotonic() > deadline:
            break
    return result


def _load(host: DatasetHost, key: Any, seed: int, name: str, into: Fingerprint) -> None:
    assert host.loader
    host.reseed(seed)
    try:
        fetched = host.fetch([key] if host.loader.batched else key)
    except Exception as error:
        into.samples[name] = _summary(error)
        return
    is_list_of_one = host.loader.batched and type(fetched) is list and len(fetched) == 1
    into.samples[name] = fields_of(fetched[0] if is_list_of_one else fetched, "sample")
    if host.loader.collate_fn not in (default_collate, default_convert):
        try:
            into.collated[name] = fields_of(host.collate(fetched, will_be_sent=False), "batch")
        except Exception as error:  # It may well need more than one sample.
            into.collated[name] = _summary(error)


def _summary(error: Exception) -> str:
    return _text(f"{type(error).__name__}: {error}")[:_MAX_PATH_CHARACTERS]


def fields_of(value: object, name: str) -> list[SampleField]:
    fields: list[SampleField] = []
    try:
        fields += islice(_fields(value, name, _MAX_DEPTH, is_label=True), _MAX_FIELDS)
    except Exception as error:  # Only collate_fn has to be able to read a sample.
        fields.append(SampleField(name, type(error).__name__, 0, 0))
    return fields


def _fields(value: Any, path: str, depth: int, is_label: bool) -> Iterator[SampleField]:
    """`is_label` is False inside objects of unknown classes, which may hold anything."""
    value = os.fspath(value) if is_a(value, os.PathLike) else plain_number(value)
    if is_a(value, str) and os.sep in value and len(value) <= _MAX_PATH_CHARACTERS:
        digest = _digest(value)
        yield SampleField(_text(path), _text(value), digest * is_label, digest, is_file_path=True)
    elif type(value) is int and value in _ADDRESSES:
        return  # An id(), such as MONAI notes of each transform that it applies.
    elif value is None or is_a(value, int | float | str):
        label = 0 if is_a(value, float) else _digest(value)
        yield SampleField(_text(path), reprlib.repr(value), label * is_label, _digest(value))
    elif is_a(value, torch.Tensor) or hasattr(type(value), "__array_interface__"):
        shown, label, contents = _describe_array(value)
        yield SampleField(_text(path), shown, label * is_label, contents)
    elif is_a(value, list | tuple) and value and all(type(x) in (int, float) for x in value):
        numbers = [x for x in value if type(x) is float or x not in _ADDRESSES]
        label = _digest([len(value), *(x for x in numbers if type(x) is int)])
        yield SampleField(_text(path), reprlib.repr(value), label * is_label, _digest(numbers))
    elif depth:
        is_label &= is_a(value, Mapping | list | tuple) or dataclasses.is_dataclass(type(value))
        parts = list(data_parts(value, _MAX_FIELDS))
        if is_a(value, Mapping):
            parts = [(f"[{key!r}]", value[key]) for key in sorted(value, key=str)]
        if is_a(value, list | tuple):
            shown = f"{len(value)} items"
            yield SampleField(_text(path), shown, _digest(shown) * is_label, _digest(shown))
        elif not parts:
            yield SampleField(_text(path), type(value).__name__, 0, digest_if_possible(value) or 0)
        for suffix, part in parts:
            yield from _fields(part, path + suffix, depth - 1, is_label)


def _describe_array(array: Any) -> tuple[str, int, int]:
    """Its text, its label and its contents. What else a subclass holds is bookkeeping."""
    if is_a(array, torch.Tensor):
        array = torch.Tensor.as_subclass(array, torch.Tensor).detach()
        if array.layout is not torch.strided or array.is_nested or array.is_quantized:
            return "a tensor", 0, digest_if_possible(array) or 0
        array = (array.float() if array.is_floating_point() else array).cpu().numpy()
    array = np.asarray(array)
    if array.dtype.hasobject:
        return f"shape {array.shape}", _digest(array.shape), _digest(array.shape)
    contents = zlib.crc32(array.tobytes())
    is_pixels = array.dtype == np.uint8 and array.size > _MAX_LABEL_BYTES
    is_exact = array.dtype.kind in "biuU" and not is_pixels
    shown = f"{reprlib.repr(array.ravel()[:8].tolist())} of shape {array.shape}"
    return shown, _digest((array.shape, contents * is_exact)), contents


def _digest(value: object) -> int:
    return zlib.crc32(_text(repr(value)).encode())


def _text(text: str) -> str:
    """A file's name may hold bytes that are no UTF-8."""
    return text.encode(errors="backslashreplace").decode()
