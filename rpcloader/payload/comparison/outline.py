"""Compares a value that can't be pickled with its counterpart in another process."""

import enum
import io
import logging
import os
import socket
import types
import zlib
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch

from rpcloader.introspection.object_graph import Parts, data_parts, is_a, walk
from rpcloader.payload.comparison.checksums import checksum_if_possible

_RESOURCE_MODULES = ("_thread", "threading", "queue", "concurrent", "multiprocessing.synchronize")
_SCALARS = (int, float, str, bytes, np.generic, enum.Enum, os.PathLike, type(None))
_MAX_DEPTH, _MAX_PARTS = 8, 20_000


class Outline(NamedTuple):
    """A checksum for each part of a value, by its path. Locks and files count by their type."""

    checksums: dict[str, int | None]

    @classmethod
    def of(cls, value: object) -> "Outline":
        holders = walk(value, "", _parts_of, _MAX_DEPTH, _MAX_PARTS)
        # The walk gives each object once, but a small integer may be the value of many parts.
        parts = ((path + suffix, p) for path, holder in holders for suffix, p in _parts_of(holder))
        return cls({path: _checksum(part) for path, part in (("", value), *parts)})

    def first_difference(self, other: "Outline") -> str | None:
        """Returns the path of a part that differs, or that only one of the two outlines has."""
        differing = self.checksums.items() ^ other.checksums.items()
        return min((path for path, _ in differing), default=None)


def is_a_resource(value: object) -> bool:
    """Whether the value is a lock, a file or the like, of which a node's import makes its own."""
    kind = type(value)
    return (
        issubclass(kind, io.IOBase | socket.socket | logging.Logger)
        or f"{kind.__module__}.".startswith(tuple(f"{name}." for name in _RESOURCE_MODULES))
        or not (kind.__dictoffset__ or hasattr(kind, "__slots__") or issubclass(kind, Collection))
    )


def _parts_of(value: object) -> Parts:
    if not (_is_scalar(value) or is_a_resource(value)):
        yield from data_parts(value, _MAX_PARTS)


def _is_scalar(value: object) -> bool:
    return issubclass(type(value), _SCALARS)


def _checksum(part: Any) -> int | None:
    if is_a(part, np.ndarray | torch.Tensor):
        return checksum_if_possible(part)
    if _is_scalar(part):
        text = repr(part)
    elif is_a(part, set | frozenset):
        text = repr(sorted(repr(item) for item in part if _is_scalar(item)))
    else:
        is_named = is_a(part, type | types.FunctionType)
        text = (part if is_named else type(part)).__qualname__
    return zlib.crc32(text.encode(errors="backslashreplace"))
