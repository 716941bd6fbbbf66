"""Fingerprints a few samples, so that the trainer can compare nodes, workers and its own fork."""

import os
import reprlib
import time
import zlib
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, default_convert

from rpcloader.introspection.object_graph import data_parts, is_a
from rpcloader.net.messages import Excerpt, Fingerprint, SampleField
from rpcloader.payload.comparison.checksums import checksum_if_possible
from rpcloader.payload.comparison.closeness import ADDRESSES, excerpt_of
from rpcloader.payload.requests import Probe
from rpcloader.torch_compat.lengths import length_of
from rpcloader.torch_compat.seeding import derive_seed, python_number, seed_all, seed_as_worker
from rpcloader.usercode.loading import machine
from rpcloader.usercode.loading.dataset_host import DatasetHost

_BASE_SEED = derive_seed("probing worker") >> 1
_MAX_COLLATED = 4
_MAX_DEPTH = 8
_MAX_FIELDS = 500
_MAX_PATH_CHARACTERS = 1024


def fingerprint(host: DatasetHost, probe: Probe) -> Fingerprint:
    assert host.loader
    workers = host.loader.num_workers or (2 if probe.warm_up else 1)
    worker = 1 if probe.warm_up and workers > 1 else 0
    seed_as_worker(_BASE_SEED, worker)
    host.start_worker(worker, workers, _BASE_SEED + worker)
    result = Fingerprint(length_of(host.dataset), {})
    opened = [] if probe.explain is None else machine.watch_opened_files()
    if probe.warm_up:
        last = [*probe.keys.values()][-1]
        _load_all(host, {"a warm-up": last, "another": last}, 0, Fingerprint(None, {}), at_least=2)
    _load_all(host, probe.keys, probe.budget_s, result)
    if probe.explain is not None:
        result.files = machine.checksums_of_files([*probe.explain, *opened])
        result.packages = machine.installed_packages()
    return result


def _load_all(
    host: DatasetHost, keys: dict[str, Any], budget_s: float, into: Fingerprint, at_least: int = 1
) -> None:
    """Loads the samples, and collates them in groups, since mixup does nothing to a batch of one.

    The first groups are small, so that two probes which stop at different samples share some.
    """
    assert host.loader
    deadline, group_size = time.monotonic() + budget_s, at_least
    group: dict[str, Any] = {}
    for count, (name, key) in enumerate(keys.items(), 1):
        group |= _load(host, key, _text(name), into)
        is_last = count == len(keys) or (count >= at_least and time.monotonic() > deadline)
        are_lists = host.loader.batched and all(type(each) is list for each in group.values())
        if group and (is_last or len(group) >= group_size or not are_lists):
            fetched = [*chain(*group.values())] if are_lists else [*group.values()][-1]
            _collate(host, fetched, " and ".join(group), into)
            group, group_size = {}, min(2 * group_size, _MAX_COLLATED)
        if is_last:
            break


def _load(host: DatasetHost, key: Any, name: str, into: Fingerprint) -> dict[str, Any]:
    """Returns what `collate_fn` would be given, under `name`, or {} if the dataset raises."""
    assert host.loader
    # All generators get one seed, since the trainer may find them by other paths than a node does.
    seed = derive_seed("probe", name)
    for seed_one in host.held_generators.seeders.values():
        seed_one(seed)
    seed_all(seed)
    try:
        fetched = host.fetch([key] if host.loader.batched else key)
    except Exception as error:
        into.samples[name] = _summary(error)
        return {}
    is_list_of_one = host.loader.batched and type(fetched) is list and len(fetched) == 1
    into.samples[name] = fields_of(fetched[0] if is_list_of_one else fetched, "sample")
    return {name: fetched}


def _collate(host: DatasetHost, fetched: Any, name: str, into: Fingerprint) -> None:
    assert host.loader
    if host.loader.collate_fn not in (default_collate, default_convert):
        try:
            into.collated[name] = fields_of(host.collate(fetched, will_be_sent=False), "batch")
        except Exception as error:  # `collate_fn` may well need a whole batch.
            into.collated[name] = _summary(error)


def _summary(error: Exception) -> str:
    return _text(f"{type(error).__name__}: {error}")[:_MAX_PATH_CHARACTERS]


def fields_of(value: object, name: str) -> list[SampleField]:
    fields: list[SampleField] = []
    try:
        fields += islice(_fields(value, name, _MAX_DEPTH), _MAX_FIELDS)
    except Exception as error:  # Only collate_fn has to be able to read a sample.
        fields.append(SampleField(name, type(error).__name__, 0, 0))
    return fields


def _fields(value: Any, path: str, depth: int) -> Iterator[SampleField]:
    value = os.fspath(value) if is_a(value, os.PathLike) else _as_number(value)
    if is_a(value, str) and os.sep in value and len(value) <= _MAX_PATH_CHARACTERS:
        checksum = _checksum(value)
        yield SampleField(_text(path), _text(value), checksum, checksum, is_file_path=True)
    elif type(value) is int and value in ADDRESSES:
        return  # The result of id() differs between processes.
    elif is_a(value, float):
        yield SampleField(_text(path), repr(value), 0, _checksum(value), excerpt=_floats([value]))
    elif value is None or is_a(value, int | str | bytes):
        yield SampleField(
            _text(path), _text(reprlib.repr(value)), _checksum(value), _checksum(value)
        )
    elif is_a(value, torch.Tensor) or hasattr(type(value), "__array_interface__"):
        yield _array_field(_text(path), value)
    elif is_a(value, list | tuple) and value and all(type(x) in (int, float) for x in value):
        numbers = [x for x in value if type(x) is float or x not in ADDRESSES]
        label = _checksum([len(value), *(x for x in numbers if type(x) is int)])
        excerpt = _floats([x for x in numbers if type(x) is float])
        yield SampleField(
            _text(path), reprlib.repr(value), label, _checksum(numbers), excerpt=excerpt
        )
    elif depth:
        parts = list(data_parts(value, _MAX_FIELDS))
        if is_a(value, Mapping):
            parts = [(f"[{key!r}]", value[key]) for key in sorted(value, key=str)]
        if is_a(value, list | tuple):
            shown = f"{len(value)} items"
            yield SampleField(_text(path), shown, _checksum(shown), _checksum(shown))
        elif not parts:
            # Equal objects may pickle differently in two processes, so this checksum is compared
            # only within a node.
            yield SampleField(
                _text(path), type(value).__name__, 0, checksum_if_possible(value) or 0
            )
        for suffix, part in parts:
            yield from _fields(part, path + suffix, depth - 1)


def _as_number(value: Any) -> Any:
    """Converts a scalar unless it is a float, whose array tells how coarsely it is rounded."""
    number = python_number(value)
    return value if is_a(number, float) else number


def _floats(values: list[float]) -> Excerpt | None:
    return excerpt_of(np.array(values, np.float64))


def _array_field(path: str, array: Any) -> SampleField:
    """Describes an array by its shape and values, and ignores whatever else a subclass holds."""
    epsilon = 0.0
    if is_a(array, torch.Tensor):
        array = torch.Tensor.as_subclass(array, torch.Tensor).detach()
        if array.layout is not torch.strided or array.is_nested or array.is_quantized:
            return SampleField(path, "a tensor", 0, checksum_if_possible(array) or 0)
        if array.is_floating_point():  # NumPy has no bfloat16.
            epsilon = torch.finfo(array.dtype).eps
            array = array if array.dtype is torch.float64 else array.float()
        array = array.cpu().numpy()
    array = np.asarray(array)
    if array.dtype.hasobject:
        return SampleField(
            path, f"shape {array.shape}", _checksum(array.shape), _checksum(array.shape)
        )
    contents, excerpt = zlib.crc32(array.tobytes()), excerpt_of(array, epsilon)
    shown = f"{reprlib.repr(array.ravel()[:8].tolist())} of shape {array.shape}"
    label = _checksum((array.shape, 0 if excerpt else contents))
    return SampleField(
        path, shown if array.shape else repr(array.item()), label, contents, excerpt=excerpt
    )


def _checksum(value: object) -> int:
    return zlib.crc32(_text(repr(value)).encode())


def _text(text: str) -> str:
    """Makes text encodable, since a file's name may hold bytes that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()
