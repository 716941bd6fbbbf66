"""Speaks up about objects through which forked workers share state, which nodes can't."""

import pickle
from functools import partial
from multiprocessing.managers import BaseProxy

from rpcloader.errors import warn_user
from rpcloader.introspection.object_graph import Parts, code_parts, data_parts, is_a, walk
from rpcloader.payload.steps import Serve

_MAX_DEPTH = 12
_MAX_PARTS = 20_000
_warned_of: set[tuple[type, str]] = set()


class SharedStateError(pickle.PicklingError):
    """Its text names the remedy too."""


def refuse_proxy(part: object) -> None:
    """It would pickle, but name a socket on the trainer's machine and a key that no node has."""
    if is_a(part, BaseProxy):
        raise SharedStateError(
            "it is a proxy for a multiprocessing.Manager, which the nodes can't reach. Use a plain "
            "dict or list, of which each worker then has its own, or keep shared results in files."
        )


def is_shared_with_forks(value: object, error: Exception) -> bool:
    """For a value whose pickling raised `error`. A node's own would not be shared."""
    parts = walk(value, "", partial(data_parts, max_items=64), _MAX_DEPTH, _MAX_PARTS)
    return isinstance(error, SharedStateError) or any(
        type(part).__module__ == "multiprocessing.sharedctypes" for _, part in parts
    )


def warn_of_shared_memory(root: object, name: str, shared: list[object]) -> None:
    """`shared` holds the parts of `root` that a pickler has found in shared memory."""
    wanted = set(map(id, shared))
    found = walk(root, name, _all_parts, _MAX_DEPTH, _MAX_PARTS) if shared else ()
    paths = [path.lstrip(".") for path, part in found if id(part) in wanted]
    # Hugging Face and timm keep these like that, and change them only between epochs.
    paths = [path for path in paths if not path.endswith(("epoch", "._mixup_enabled"))]
    key = type(root.dataset if isinstance(root, Serve) else root), "".join(paths[:1])
    if paths and key not in _warned_of:
        _warned_of.add(key)
        warn_user(
            f"{paths[0]} is in shared memory, but the nodes get a copy. They see what the trainer "
            "changes only when the dataset is sent again, as a loader does when an epoch starts, "
            "and the trainer never sees their changes. To change samples within an epoch, have "
            "the sampler pass the value with each index. If it doesn't change, use a clone()."
        )


def _all_parts(obj: object) -> Parts:
    yield from data_parts(obj, 64)
    yield from code_parts(obj)
