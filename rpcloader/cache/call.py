"""One call of a cached function on a node.

A cache hit skips whatever else the call would have done. So a result is kept only if the call drew
no random number, changed nothing that is in its key, and took no input that we could not see.
"""

import contextlib
import hashlib
import inspect
import os
import sys
import time
import types
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rpcloader.cache import entry, images, recording
from rpcloader.cache.draws import UNSEEDED_SOURCES, GeneratorStates, entropy_requests, other_seeds
from rpcloader.cache.keys import files, libraries, settings
from rpcloader.cache.keys.digest import Digest, Unknowable
from rpcloader.cache.node_cache import NodeCache
from rpcloader.errors import RpcLoaderError, RpcLoaderWarning
from rpcloader.payload.pickling import Payload, pack_result

_MAX_KNOWN_FUNCTIONS = 64
# Two random flips may well come out the same, so this many calls are repeated.
_REPEATS_FOR_UNSEEDED = 8
# A function whose digest changes in this many calls in a row would spend its time on hashing.
_MAX_CHANGES_IN_A_ROW = 8
_DRAWS = (
    "every epoch would get the same draws. Cache only the part that comes before the first random "
    "transform"
)


class _Function:
    """What this process knows of one cached callable."""

    def __init__(self, fn: Callable[..., Any], ignore: tuple[str, ...], version: object) -> None:
        self.fn, self.ignore, self.version = fn, ignore, version
        named = getattr(fn, "func", fn)
        self.name = f"cached({getattr(named, '__qualname__', type(named).__qualname__)})"
        self.is_cacheable, self.has_run, self.repeats = True, False, 0
        self._digest: Digest | None = None
        self._changes_in_a_row = 0
        self._warned: set[str] = set()
        self._parameters: list[str] = []
        with contextlib.suppress(ValueError, TypeError):  # Native code may have no signature.
            found = inspect.signature(fn).parameters.values()
            self._parameters = [p.name for p in found if p.kind < p.VAR_POSITIONAL]

    def digest(self) -> Digest:
        """Returns the half of the key that stands for the code, and for all that the code holds."""
        old = self._digest
        changed = old and old.changed()
        self._changes_in_a_row = self._changes_in_a_row + 1 if changed else 0
        if old and not changed:
            return old
        if changed and self._changes_in_a_row >= _MAX_CHANGES_IN_A_ROW:
            raise Unknowable(changed, "different at every call")
        self._digest = self.new_digest()
        return self._digest

    def new_digest(self) -> Digest:
        found = Digest(self.ignore, is_kept=True)
        found.say(self.version, libraries.installed(), torch.__version__, np.__version__)
        found.say(found.watch.value("the default dtype", torch.get_default_dtype))
        settings.add_switches(found)
        found.add(self.fn, "self")
        settings.add_registries(found)
        found.finish()
        if found.names & {"get_rank", "get_world_size"}:
            found.say(os.environ.get("RANK"), os.environ.get("WORLD_SIZE"))
        return found

    def digest_of_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Digest:
        """Returns the half of the key that stands for the arguments."""
        found, names = Digest(self.ignore), self._parameters
        for place, value in (*enumerate(args), *kwargs.items()):
            name = names[place] if isinstance(place, int) and place < len(names) else str(place)
            if name not in self.ignore:
                found.say(place)
                found.add(value, name)
        settings.add_registries(found, settings.CONFIGURATION_PACKAGES)
        return found

    def refusal(self, reason: str, consequence: str) -> RpcLoaderError:
        return RpcLoaderError(f"{self.name} is refused: {reason}, and {consequence}.")

    def warn(self, reason: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            text = f"{self.name} did not keep a result, because {reason}."
            warnings.warn(text, RpcLoaderWarning, stacklevel=1)

    def give_up(self, error: Unknowable | RecursionError) -> None:
        self.is_cacheable = False
        if isinstance(error, RecursionError):
            self.warn("its data is nested too deeply to compare. Pass it flatter data")
            return
        name, what = error.args
        self.warn(
            f"`{name}` is {what}. If that has no bearing on the result, pass ignore=[{name!r}]. "
            "Otherwise cache a function that takes only simple values, such as a path"
        )


_known: dict[object, _Function] = {}
# A new child may have been forked to change the dataset, in ways that a Watch would not notice.
os.register_at_fork(after_in_child=_known.clear)


def _function_for(fn: Callable[..., Any], ignore: tuple[str, ...], version: object) -> _Function:
    # A bound method is a new object each time that it is looked up.
    parts = (fn.__func__, fn.__self__) if isinstance(fn, types.MethodType) else (fn, None)
    identity = id(parts[0]), id(parts[1]), ignore, repr(version)
    function = _known.pop(identity, None) or _Function(fn, ignore, version)
    _known[identity] = function
    if len(_known) > _MAX_KNOWN_FUNCTIONS:
        _known.pop(list(_known)[0], None)  # noqa: RUF015 (another thread may be adding one)
    return function


def call_through(
    cache: NodeCache,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    ignore: tuple[str, ...],
    version: object,
) -> Any:
    if recording.is_recording():
        return fn(*args, **kwargs)  # The cached call around this one has to see all of its inputs.
    code = fn.__code__ if isinstance(fn, types.FunctionType) else None
    is_method = code and code.co_argcount and code.co_varnames[0] in ("self", "cls")
    if is_method and args and args[0] is not None:
        # The instance counts as part of the function. As an argument, a whole dataset would be
        # hashed for every call.
        fn, args = types.MethodType(fn, args[0]), args[1:]
    function = _function_for(fn, ignore, version)
    try:
        call = _CachedCall(function, args, kwargs) if function.is_cacheable else None
    except (Unknowable, RecursionError) as error:
        function.give_up(error)
        call = None
    if call is None:
        cache.count(is_hit=False)
        return fn(*args, **kwargs)
    lookup = entry.Lookup([*call.code.classes, *call.arguments.classes])
    is_hit = cache.get(call.key, lookup.allocate, lookup.is_fresh) is not None
    cache.count(is_hit)
    recording.note_other_call(call.named | lookup.read)
    return lookup.result() if is_hit else call.run(cache)


class _ResultDigest(Digest):
    def _add_attributes_of_tensor(self, tensor: torch.Tensor, name: str) -> None:
        """Leaves a tensor's attributes out, because a library may note objects' addresses there."""


class _CachedCall:
    """One call of a cached function. It has its key from the start, and `run` is for a miss."""

    def __init__(self, function: _Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._function, self._args, self._kwargs = function, args, kwargs
        self._began_ns = time.time_ns()
        self.code, self.arguments = function.digest(), function.digest_of_arguments(args, kwargs)
        self.named = self.code.files | self.arguments.files
        self.key = hashlib.blake2s(entry.FORMAT + self.code.digest + self.arguments.digest).digest()

    def run(self, cache: NodeCache, may_retry: bool = True) -> Any:
        function, code = self._function, self.code
        states = GeneratorStates(code.generators | self.arguments.generators)
        modules, requests, memo_hits = len(sys.modules), entropy_requests(), self._memo_hits()
        with recording.recording(self.arguments.files) as seen:
            result = recording.as_recorded(function.fn)(*self._args, **self._kwargs)
            payload = self._pack(result)  # A lazy result may open its file only now.
        # Libraries read files and draw from the global generators while they are being set up.
        is_first_read = not function.has_run and seen.unseen == recording.UNNAMED_FILE
        was_setting_up = may_retry and (len(sys.modules) > modules or is_first_read)
        function.has_run = True
        if generator := states.drawn_from(held_only=was_setting_up):
            raise function.refusal(f"it draws random numbers from {generator}", _DRAWS)
        if self._has_changed_its_key():
            return result
        if was_setting_up:
            states.restore()
            return self.run(cache, may_retry=False)
        result = entry.copy_of(payload)  # A second call may fill the same buffer again.
        if lookup := code.computed_lookup or self.arguments.computed_lookup:
            seen.unseen = f"may have read anything through {lookup}"
        if self._memo_hits() > memo_hits:
            seen.unseen = "took a value that a functools.cache remembers from an earlier call"
        if seen.unseen and function.version is None:
            function.warn(
                f"it {seen.unseen}, so a change in its input could go unnoticed. Pass each file's "
                "path as an argument, or give it a version=1 that you raise when the input changes"
            )
            return result
        may_draw = entropy_requests() > requests or code.names & UNSEEDED_SOURCES
        if may_draw and function.repeats < _REPEATS_FOR_UNSEEDED:
            payload = self._pack(result)
            self._refuse_if_it_differs(result)
        inputs = seen.stamps | self.named
        if files.are_settled(inputs, self._began_ns) and files.are_unchanged(inputs):
            read = {name: stamp for name, stamp in inputs.items() if name not in self.named}
            cache.put(self.key, entry.parts_of(payload, read))
        return result

    def _memo_hits(self) -> int:
        return sum(memo.cache_info().hits for memo in (*self.code.memos, *self.arguments.memos))

    def _has_changed_its_key(self) -> bool:
        function = self._function
        try:
            if (
                function.digest_of_arguments(self._args, self._kwargs).digest
                != self.arguments.digest
            ):
                if files.are_unchanged(self.arguments.files):
                    function.warn("it changes its arguments. Have it change a copy")
                return True
            after = function.new_digest() if self.code.watch.changed() else self.code
            return after.digest != self.code.digest
        except (Unknowable, RecursionError) as error:
            function.give_up(error)
            return True

    def _pack(self, result: object) -> Payload:
        try:
            return images.pack(result) or pack_result(result)
        except Exception as error:
            raise self._function.refusal(
                f"its result can't be pickled ({error})",
                "so can't be kept. Return arrays, tensors, images or built-in values",
            ) from error

    def _refuse_if_it_differs(self, first: object) -> None:
        """Repeats the call with other seeds, since a generator made inside it leaves no trace."""
        function, digests = self._function, set()
        with other_seeds(function.repeats):
            second = entry.copy_of(self._pack(function.fn(*self._args, **self._kwargs)))
        for result in (first, second):
            found = _ResultDigest(is_kept=True)
            # The parts before the unknowable one are compared.
            with contextlib.suppress(Unknowable):
                found.add(result, "result")
            digests.add(found.digest)
        if len(digests) > 1:
            reason = "it gave two results for the same arguments, so it draws random numbers"
            function.repeats = 0
            raise function.refusal(reason, _DRAWS)
        function.repeats += 1
