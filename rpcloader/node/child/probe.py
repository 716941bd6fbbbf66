"""Fingerprints a few samples, so that the trainer can compare replicas of a dataset."""

import dataclasses
import time
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from rpcloader.net.messages import Fingerprint
from rpcloader.node.child.dataset_host import DatasetHost
from rpcloader.payload.checksums import digest_of
from rpcloader.payload.pickling import pack_result
from rpcloader.payload.requests import Probe
from rpcloader.torch_compat.lengths import length_of
from rpcloader.torch_compat.seeding import derive_seed, seed_all

# Slow samples are compared in smaller numbers, so that they don't hold up the start.
_TIME_BUDGET_S = 1.0
_MAX_DEPTH = 8
# Larger arrays of bytes are pixels, which two versions of a decoder may round differently.
_MAX_LABEL_BYTES = 16


def fingerprint(host: DatasetHost, probe: Probe) -> Fingerprint:
    length = length_of(host.dataset)
    keys = probe.keys
    if probe.spread and length:
        # The golden ratio scatters them, so that they don't fall in step with the classes.
        keys = list(
            dict.fromkeys(int(length * (n * 0.618034 % 1)) for n in range(1, len(keys) + 1))
        )
    if probe.warm_up:
        _digests(host, keys[-1])
    result = Fingerprint(length, [], [])
    deadline = time.monotonic() + _TIME_BUDGET_S
    for key in keys:
        labels, contents = _digests(host, key)
        result.labels.append(labels)
        result.contents.append(contents)
        if time.monotonic() > deadline:
            break
    return result


def _digests(host: DatasetHost, key: Any) -> tuple[int, int]:
    """Zeros for a sample that raises: its batch will raise too, and say why."""
    assert host.loader
    seed_all(derive_seed("probe"))
    try:
        sample = host.fetch([key] if host.loader.batched else key)
        labels = zlib.crc32(repr(list(_labels(sample, _MAX_DEPTH))).encode())
    except Exception:
        return 0, 0
    try:
        return labels, digest_of(pack_result(sample))
    except Exception:
        return labels, labels  # Only what collate_fn makes of a sample has to pickle.


def _labels(value: Any, depth: int) -> Iterator[object]:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, int | str):
        yield value
    elif isinstance(value, torch.Tensor | np.ndarray):
        yield from _array_labels(value)
    elif not depth:
        return
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from _labels(key, depth - 1)
            yield from _labels(value[key], depth - 1)
    elif isinstance(value, list | tuple):
        yield len(value)
        for item in value:
            yield from _labels(item, depth - 1)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _labels(getattr(value, field.name), depth - 1)
    elif isinstance(getattr(value, "size", None), tuple):
        yield value.size  # A PIL image.


def _array_labels(array: Any) -> Iterator[object]:
    yield tuple(array.shape)
    if isinstance(array, torch.Tensor):
        if array.is_floating_point() or array.is_complex() or array.layout is not torch.strided:
            return
        array = array.numpy()
    is_pixels = array.dtype == np.uint8 and array.size > _MAX_LABEL_BYTES
    if array.dtype.kind in "biuU" and not is_pixels:
        yield zlib.crc32(array.tobytes())
