"""What earlier passes have left in a stream's process, for another process to go on from."""

import io
import pickle
import types
import warnings
from collections.abc import Iterator
from typing import Any

from rpcloader.errors import RpcLoaderWarning
from rpcloader.payload import reducers
from rpcloader.payload.comparison.checksums import digest_if_possible
from rpcloader.payload.object_graph import attributes_of, is_a
from rpcloader.torch_compat.generators import set_state, state_of
from rpcloader.torch_compat.seeding import global_states, set_global_states
from rpcloader.usercode.loading.dataset_host import DatasetHost
from rpcloader.usercode.loading.held_generators import find_generators

_MAX_ATTRIBUTE_BYTES = 256 << 10


def _digest(value: object) -> int | None:
    """None for what is large, and for an open file or the like, which a process makes itself."""
    return digest_if_possible(value, _MAX_ATTRIBUTE_BYTES)


def _is_under_way(value: Any) -> bool:
    if is_a(value, types.GeneratorType):
        return value.gi_frame is not None
    return is_a(value, Iterator) and not is_a(value, io.IOBase)


class PersistentState:
    """The generators' states, and the small attributes that iterating has changed.

    Make it before the first pass, so that it sees the dataset as the trainer gave it.
    """

    def __init__(self, host: DatasetHost) -> None:
        self._host = host
        self._attributes = attributes_of(host.dataset)
        self._has_passed = False
        self._pristine = {name: _digest(value) for name, value in self._attributes.items()}
        # Also those in modules and in large attributes, but none that the trainer has assigned.
        roots = {n: value for n, value in self._attributes.items() if not host.assignments[n]}
        roots |= {
            "its class": type(host.dataset),
            "collating": host.loader and host.loader.collate_fn,
        }
        self._held = {
            (path, _digest(state_of(generator))): generator
            for path, generator in find_generators(roots, host.user_modules())
        }

    def _as_given(self, name: str) -> tuple[int | None, int]:
        """Changes whenever the trainer gives the attribute a value, which then wins."""
        return self._pristine.get(name, 0), self._host.assignments[name]

    def pack(self) -> tuple[bytes, tuple[str, ...]]:
        """Also names the attributes that are in it."""
        changed, lost = {}, []
        for name, value in self._attributes.items():
            digest, pristine = _digest(value), self._pristine.get(name, 0)
            if digest is None and _is_under_way(value) and self._has_passed:
                lost.append(name)
            elif None not in (digest, pristine) and digest != pristine:
                changed[name] = (self._as_given(name), reducers.dumps(value))
        self._has_passed = True  # It is first packed as the first pass starts.
        held = {key: state_of(generator) for key, generator in self._held.items()}
        drawn_from = {key: state for key, state in held.items() if _digest(state) != key[1]}
        return pickle.dumps((global_states() | {"held": drawn_from}, changed, lost)), tuple(changed)

    def unpack(self, payload: bytes) -> None:
        generators, changed, lost = pickle.loads(payload)
        for key, state in generators.get("held", {}).items():
            if key in self._held:  # Or the trainer has given it another state since.
                set_state(self._held[key], state)
        for name, (given, pickled) in changed.items():
            if given == self._as_given(name):
                self._attributes[name] = pickle.loads(pickled)
        set_global_states(generators)
        for name in lost:
            warnings.warn(
                f"a stream goes on in a new process, where the dataset's iterator {name!r} starts "
                "over, as it can't be pickled. If epochs go on with it, samples are repeated. Keep "
                "the position in a plain attribute.",
                RpcLoaderWarning,
                stacklevel=1,
            )
