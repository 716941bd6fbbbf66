"""What earlier passes have left in a stream's process, for another process to go on from."""

import io
import os
import pickle
import types
from collections.abc import Iterator
from typing import Any, NoReturn

from rpcloader.errors import DatasetMismatchError
from rpcloader.introspection.object_graph import attributes_of, data_parts, is_a, nearest_parts
from rpcloader.payload import reducers
from rpcloader.payload.comparison.checksums import checksum_if_possible, checksum_of_sample
from rpcloader.payload.pickling import Payload, ResultPickler
from rpcloader.torch_compat.generators import set_state, state_of
from rpcloader.torch_compat.seeding import global_states, set_global_states
from rpcloader.usercode.loading.dataset_host import DatasetHost
from rpcloader.usercode.loading.held_generators import find_generators

_MAX_ATTRIBUTE_BYTES = 256 << 10
_COLLATE_FN = "collate_fn."
_REMEDY = (
    "Keep the position in a small, plain attribute, or use num_workers of 1 or more without "
    "persistent_workers, so that each epoch starts afresh."
)


class _StatePickler(ResultPickler):
    def reduce_other(self, obj: Any) -> Any:
        return reducers.reduce_inherited(obj) or super().reduce_other(obj)


def _pack(value: object, limit_bytes: float) -> Payload:
    pickler = _StatePickler(limit_bytes)
    pickler.dump(value)
    return pickler.payload()


def _checksum(value: object) -> int | None:
    """Returns None for a large value, and for an open file or the like, which is not carried."""
    return checksum_if_possible(value, _MAX_ATTRIBUTE_BYTES, _pack)


def _is_under_way(value: Any) -> bool:
    if is_a(value, types.GeneratorType):
        return value.gi_frame is not None
    return is_a(value, Iterator) and not is_a(value, io.IOBase)


def _iterators_in(value: object) -> Iterator[str]:
    """Yields the paths of the attributes in `value` that hold an unpicklable iterator."""
    for path, part in nearest_parts(value):
        for name, inner in attributes_of(part).items():
            if _is_under_way(inner) and _checksum(inner) is None:
                yield f"{path}.{name}"


class _LostIterator:
    """Takes the place of an iterator that stayed behind in another process.

    A dataset that makes a new one for each pass just replaces this. One that goes on with the old
    one would start over, and repeat its samples.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __iter__(self) -> "_LostIterator":
        return self

    def __next__(self) -> NoReturn:
        raise DatasetMismatchError(
            f"a stream has to go on in a new process, but the dataset's iterator {self._name!r} "
            f"can't be pickled, and starting it over would repeat samples. {_REMEDY}"
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError("it stands for an iterator that can't be pickled")


class PersistentState:
    """The generators' states, and the small attributes that loading has changed.

    Make it before the first pass, so that it sees the dataset as the trainer gave it.
    """

    def __init__(self, host: DatasetHost) -> None:
        self._host = host
        collate_fn = host.loader and host.loader.collate_fn
        self._holders = {"": attributes_of(host.dataset), _COLLATE_FN: attributes_of(collate_fn)}
        attributes = self._attributes()
        self._pristine = {name: _checksum(value) for name, value in attributes.items()}
        self._samples = {
            name: checksum_of_sample(value, containers_only=True)
            for name, value in attributes.items()
        }
        # Iterators that the trainer or worker_init_fn made count only once a pass has used them.
        self._has_passed = False
        self._too_large: set[str] = set()
        # The generators include those in modules and in large attributes, but none that the trainer
        # has assigned.
        roots = {n: value for n, value in self._holders[""].items() if not host.assignments[n]}
        roots |= {"its class": type(host.dataset), "collating": collate_fn}
        self._held = {
            (path, _checksum(state_of(generator))): generator
            for path, generator in find_generators(roots, host.user_modules())
        }

    def _attributes(self) -> dict[str, Any]:
        return {
            prefix + name: value
            for prefix, holder in self._holders.items()
            for name, value in holder.items()
        }

    def _assign(self, name: str, value: object) -> None:
        prefix = _COLLATE_FN if name.startswith(_COLLATE_FN) else ""
        holder, name = self._holders[prefix], name.removeprefix(prefix)
        self._host.shared_copies.adopt(nearest_parts(holder.get(name)), dict(nearest_parts(value)))
        holder[name] = value

    def _as_given(self, name: str) -> tuple[int | None, int]:
        """Returns a mark that changes when the trainer assigns the attribute. Its value wins."""
        return self._pristine.get(name, 0), self._host.assignments[name]

    def pack(self) -> tuple[bytes, tuple[str, ...]]:
        """Returns the state, and the names of the attributes that are in it."""
        with self._host.shared_copies.as_built():  # The trainer's changes are not the dataset's.
            return self._pack()

    def _pack(self) -> tuple[bytes, tuple[str, ...]]:
        changed, iterators, inner_iterators = {}, [], []
        for name, value in self._attributes().items():
            checksum, pristine = _checksum(value), self._pristine.get(name, 0)
            if None not in (checksum, pristine):
                if checksum != pristine:
                    changed[name] = (self._as_given(name), reducers.dumps(value))
            elif self._has_passed and checksum is None and _is_under_way(value):
                iterators.append(name)
            elif self._has_passed:
                inner_iterators += [(name, path) for path in _iterators_in(value)]
                if self._has_changed_contents(name, value):
                    self._too_large.add(name)
        self._has_passed = True  # The state is first packed as the first pass starts.
        held = {key: state_of(generator) for key, generator in self._held.items()}
        notes = {
            "held": {key: state for key, state in held.items() if _checksum(state) != key[1]},
            "inner_iterators": inner_iterators,
            "pid": os.getpid(),
            "too_large": sorted(self._too_large),
        }
        return pickle.dumps((global_states() | notes, changed, iterators)), tuple(changed)

    def _has_changed_contents(self, name: str, value: object) -> bool:
        """Whether a large attribute's data has changed. Open files and clients don't count."""
        is_container = is_a(value, list | dict | set | tuple) or hasattr(type(value), "maxlen")
        was_empty = self._pristine.get(name, 0) is not None
        if was_empty and not (is_container and _holds_only_data(value)):
            return False
        return checksum_of_sample(value, containers_only=True) != self._samples.get(name)

    def unpack(self, payload: bytes, must_be_whole: bool) -> None:
        notes, changed, iterators = pickle.loads(payload)
        self._too_large.update(notes.get("too_large", ()))
        if must_be_whole and self._too_large:
            raise DatasetMismatchError(
                f"a persistent worker has to go on in a new process, but earlier epochs changed "
                f"the dataset's {', '.join(sorted(self._too_large))}, which is too large to be "
                f"carried over, so samples could be repeated or skipped. {_REMEDY} If it is only "
                "a cache, pass trust_state=True."
            )
        for key, state in notes.get("held", {}).items():
            if key in self._held:  # Otherwise the trainer has given the generator a new state.
                set_state(self._held[key], state)
        for name, (given, pickled) in changed.items():
            if given == self._as_given(name):
                value = pickle.loads(pickled)
                # Some code notes its process id to start afresh after a fork, and must not do so
                # now.
                is_pid = type(value) is int and value == notes.get("pid") and "pid" in name.lower()
                self._assign(name, os.getpid() if is_pid else value)
        set_global_states(notes)
        for name in iterators:
            self._assign(name, _LostIterator(name))
        for name, path in notes.get("inner_iterators", ()):
            holder_path, _, attribute = path.rpartition(".")
            holder = dict(nearest_parts(self._attributes().get(name))).get(holder_path)
            if holder is not None:
                attributes_of(holder)[attribute] = _LostIterator(f"{name}.{attribute}")
        self._has_passed = True


def _holds_only_data(container: object) -> bool:
    """Tells a buffer of samples from a table of open files, by the container's first item."""
    return all(checksum_if_possible(item) is not None for _, item in data_parts(container, 1))
