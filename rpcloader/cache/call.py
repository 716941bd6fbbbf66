"""One call of a cached function on a node.

A hit skips whatever else the call would have done. So a result is kept only if the call drew no
random number, left its arguments alone, and changed nothing that bears on the next call.
"""

import contextlib
import functools
import hashlib
import os
import sys
import time
import types
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from rpcloader.cache import entry, images
from rpcloader.cache.draws import UNSEEDED_SOURCES, GeneratorStates, entropy_requests, other_seeds
from rpcloader.cache.keys import bytecode, files, libraries
from rpcloader.cache.keys.digest_code import in_class
from rpcloader.cache.keys.digest_data import Unknowable
from rpcloader.cache.keys.fingerprint import (
    ArgumentsFingerprint,
    FunctionFingerprint,
    ResultFingerprint,
    StateFingerprint,
)
from rpcloader.cache.node_cache import NodeCache
from rpcloader.cache.recording import Recording, note, recording
from rpcloader.errors import RpcLoaderError, RpcLoaderWarning
from rpcloader.payload.object_graph import attributes_of, is_a
from rpcloader.payload.pickling import Payload, pack_result

T = TypeVar("T")

_MAX_KNOWN_FUNCTIONS = 64
# A flip that is drawn twice may well come out the same, so this many calls are repeated.
_REPEATS_FOR_UNSEEDED = 8
_DRAWS = (
    "every epoch would get the same draws. Cache only the part that comes before the first random "
    "transform"
)
_STATE = "a kept result would be wrong. Cache only the part that depends on the arguments alone"


class _Function:
    """What this process knows of one callable."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        self.is_cacheable = True
        self._fingerprint: FunctionFingerprint | None = None
        # Once it is, what it changes in itself is taken for notes, and leaves its key as it is.
        self.is_vetted = False
        self.repeats = 0
        # Files that it reads on first use only. Every later result rests on them too.
        self.read_once: files.Stamps = {}
        # If it remembers things between calls: since when it may have.
        self.remembers_since_ns: int | None = None

    def forget(self) -> None:
        self._fingerprint, self.is_vetted = None, False

    @property
    def name(self) -> str:
        fn = getattr(self.fn, "func", self.fn)
        return f"cached({getattr(fn, '__qualname__', type(fn).__qualname__)})"

    def fingerprint(self) -> FunctionFingerprint:
        found = self._fingerprint
        if found is None or not (found.watch.is_unchanged() and files.are_unchanged(found.files)):
            self.forget()
            states = GeneratorStates({})
            found = self.keyed(FunctionFingerprint, self.fn)
            if states.drawn_from():
                states.restore()  # The walk has imported a module that draws.
            self._fingerprint = found
        return found

    def keyed(self, make: Callable[..., T], *of: object) -> T:
        try:
            return make(*of)
        except (Unknowable, RecursionError) as error:
            reason = error if isinstance(error, Unknowable) else "its data is nested too deeply"
            raise self.refusal(
                str(reason),
                "a change in that could not be noticed. Give the function a path or other plain "
                "data instead, and let it open what it needs",
            ) from None

    def refusal(self, reason: str, consequence: str) -> RpcLoaderError:
        return RpcLoaderError(f"{self.name} is refused: {reason}, and {consequence}.")

    def warn(self, reason: str) -> None:
        text = f"{self.name} keeps no results, because {reason}."
        warnings.warn(text, RpcLoaderWarning, stacklevel=1)


_known: dict[tuple[int, int], _Function] = {}
# A new child may have been forked to change the dataset, in ways too deep for a watch.
os.register_at_fork(after_in_child=_known.clear)


def _function_for(fn: Callable[..., Any]) -> _Function:
    # A bound method is a new object each time that it is looked up.
    parts = (fn.__func__, fn.__self__) if isinstance(fn, types.MethodType) else (fn, None)
    identity = id(parts[0]), id(parts[1])
    function = _known.pop(identity, None) or _Function(fn)
    _known[identity] = function
    if len(_known) > _MAX_KNOWN_FUNCTIONS:
        _known.pop(list(_known)[0], None)  # noqa: RUF015 (another thread may be adding one)
    return function


def _is_a_method(fn: object) -> bool:
    code = fn.__code__ if isinstance(fn, types.FunctionType) else None
    return bool(code and code.co_argcount and code.co_varnames[0] in ("self", "cls"))


def _assigned_since(owner: object, before: dict[str, Any]) -> set[str]:
    """Apart from cached properties, which whoever reads them fills."""
    changed = (n for n, value in list(attributes_of(owner).items()) if value is not before.get(n))
    return {n for n in changed if not is_a(in_class(type(owner), n), functools.cached_property)}


def _used_by_callers(attributes: set[str]) -> str | None:
    """One of these that the user's code on this thread's stack reads."""
    frame: Any = sys._getframe() if attributes else None
    while frame:
        if not libraries.owns(frame.f_globals):
            for name in sorted(attributes & bytecode.attributes_loaded_by(frame.f_code)):
                return name
        frame = frame.f_back
    return None


def call_through(
    cache: NodeCache, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if args and args[0] is not None and _is_a_method(fn):
        # As an argument, all of the dataset would be digested for every call.
        fn, args = types.MethodType(fn, args[0]), args[1:]
    function = _function_for(fn)
    if not function.is_cacheable:
        cache.count(is_hit=False)
        return fn(*args, **kwargs)
    call = _CachedCall(function, args, kwargs)
    lookup = entry.Lookup([*call.code.classes, *call.arguments.classes])
    is_hit = cache.get(call.key, lookup.allocate, lookup.is_fresh) is not None
    cache.count(is_hit)
    note(call.code.files | call.arguments.files)
    if is_hit:
        note(lookup.read)
        return lookup.result()
    return call.run(cache)


class _CachedCall:
    """One call of a cached function. Has its key from the start. `run` is for a miss."""

    def __init__(self, function: _Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._function, self._args, self._kwargs = function, args, kwargs
        self._began_ns = time.time_ns()
        self.code = function.fingerprint()
        self.arguments = function.keyed(ArgumentsFingerprint, args, kwargs)
        self.key = hashlib.blake2s(entry.FORMAT + self.code.digest + self.arguments.digest).digest()

    def run(self, cache: NodeCache) -> Any:
        function, code = self._function, self.code
        picked = code.files_picked_by([*self._args, *self._kwargs.values()])
        owner = function.fn.__self__ if isinstance(function.fn, types.MethodType) else function.fn
        attributes = dict(attributes_of(owner))
        try:
            requests = entropy_requests()
            result, payload, seen = self._compute()
            is_unseeded = entropy_requests() > requests or bool(code.names & UNSEEDED_SOURCES)
            if self._has_changed_its_arguments():
                if files.are_unchanged(self.arguments.files):
                    function.warn("it changes its arguments. Have it change a copy")
                return result  # It may be the argument that was changed.
            result = entry.copy_of(payload)  # Now, as a second call may fill the same buffer.
            has_state = not function.is_vetted and (code.has_memo or not code.watch.is_unchanged())
            if has_state and function.remembers_since_ns is None:
                function.remembers_since_ns = self._began_ns
            if name := _used_by_callers(_assigned_since(owner, attributes)):
                function.is_cacheable = False
                function.warn(
                    f"it sets `{name}`, and its caller reads an attribute of that name. Return "
                    "the value instead, or rename it"
                )
            elif has_state or (is_unseeded and function.repeats < _REPEATS_FOR_UNSEEDED):
                function.repeats += 1
                self._vet(result, seen, is_unseeded)
                payload = self._pack(result)
        finally:
            if function.is_vetted:
                code.watch.accept_changes()
        named, read = code.files | self.arguments.files, picked | seen.stamps
        if all(stamp and stamp.is_folder for stamp in self.arguments.files.values()):
            read = files.in_folders(self.arguments.files, unless=seen.opened) | read
        # Without `nearby`, which the others have heard of, or it would grow from call to call.
        note(read := read | function.read_once)
        read = seen.nearby | read
        rests_on = read | named
        # What it remembers of a file that has changed since would be kept under the new stamp.
        since_ns = function.remembers_since_ns or self._began_ns
        is_certain = files.are_settled(rests_on, since_ns) and files.are_unchanged(rests_on)
        if is_certain and function.is_cacheable:
            unnamed = {path: stamp for path, stamp in read.items() if path not in named}
            cache.put(self.key, entry.parts_of(payload, unnamed))
        return result

    def _compute(self) -> tuple[Any, Payload, Recording]:
        states = GeneratorStates(self.code.generators | self.arguments.generators)
        modules = len(sys.modules)
        with recording() as seen:
            result = self._function.fn(*self._args, **self._kwargs)
            payload = self._pack(result)  # Inside, as a lazy result may only now open its file.
        generator = states.drawn_from()
        if generator and len(sys.modules) > modules and not self._has_changed_its_arguments():
            states.restore()  # It may have been an import that drew, which a hit would not do.
            return self._compute()
        if generator:
            raise self._function.refusal(f"it draws random numbers from {generator}", _DRAWS)
        return result, payload, seen

    def _pack(self, result: object) -> Payload:
        try:
            return images.pack(result) or pack_result(result)
        except Exception as error:
            raise self._function.refusal(
                f"its result can't be pickled ({error})",
                "so can't be kept. Return arrays, tensors, images or plain data",
            ) from error

    def _has_changed_its_arguments(self) -> bool:
        after = self._function.keyed(ArgumentsFingerprint, self._args, self._kwargs)
        return after.digest != self.arguments.digest

    def _vet(self, first: object, seen: Recording, is_unseeded: bool) -> None:
        """Calls it again, to tell harmless notes from state and from unseen draws.

        A function may open a file on first use, or note what it read last, as MONAI's readers do.
        The second call then gives the same result and changes nothing more.
        """
        function = self._function
        state = self._present_state()
        try:
            with other_seeds(function.repeats) if is_unseeded else contextlib.nullcontext():
                _, payload, seen_again = self._compute()
            results = (first, entry.copy_of(payload))
            if len({function.keyed(ResultFingerprint, each).digest for each in results}) > 1:
                cause = "draws random numbers of its own" if is_unseeded else "has state"
                reason = f"it gave two results for the same arguments, so it {cause}"
                raise function.refusal(reason, _DRAWS if is_unseeded else _STATE)
        except BaseException:
            function.forget()  # Its key no longer describes it.
            function.repeats = 0
            raise
        if self._present_state() != state:
            function.is_cacheable = False
            function.warn(
                "each call changes a variable or an attribute that it also reads. Move counters "
                "and logs out of it"
            )
        read, read_again = (each.nearby | each.stamps for each in (seen, seen_again))
        function.read_once |= {path: was for path, was in read.items() if path not in read_again}
        function.is_vetted = True

    def _present_state(self) -> bytes:
        now = StateFingerprint(self._function.fn)
        self.code.generators |= now.generators
        return now.digest
