"""The steps that make a dataset on a node. A changed dataset is the old steps plus one more.

Any node can so reach any version from nothing, and one that has an earlier version forks it.
"""

import os
import sys
import types
import uuid
import weakref
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import cloudpickle
import torch

from rpcloader.errors import RpcLoaderError
from rpcloader.net.messages import too_large
from rpcloader.net.pool_options import PoolOptions
from rpcloader.payload import steps
from rpcloader.payload.exceptions import add_note
from rpcloader.payload.object_graph import find_unpicklable
from rpcloader.payload.pickling import Payload, ReferencedCode, RequestPickler, pack_request
from rpcloader.payload.steps import ProcessSettings, Source
from rpcloader.payload.tensors import Reduction
from rpcloader.stored_names import with_renamed_fields
from rpcloader.torch_compat.ranks import process_group, rank_variables
from rpcloader.usercode.capture import find_globals, user_modules
from rpcloader.usercode.capture.change_tracking import SentGlobals
from rpcloader.usercode.capture.pickle_by_reference import NotAVariable, Sentinels


@dataclass(frozen=True, eq=False)
class BuildSteps:
    """One version of a dataset, as data. It never changes, and is the same on any pool."""

    steps: tuple[Payload, ...] = ()
    # What a process that has applied the steps holds, so that later ones add only what is new.
    modules: dict[str, Source] = field(default_factory=dict)
    settings: ProcessSettings | None = None
    sent: SentGlobals = field(default_factory=SentGlobals)
    stored: frozenset[str] = frozenset()
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    __setstate__ = with_renamed_fields(surroundings="settings", shelved="stored")

    def followed_by(self, step: Payload, **changes: Any) -> "BuildSteps":
        return replace(self, steps=(*self.steps, step), key=uuid.uuid4().hex, **changes)

    def has_current_code(self) -> bool:
        return self.settings == _process_settings() and not user_modules.was_reloaded(self.modules)

    def is_current(self) -> bool:
        return self.has_current_code() and not self.sent.changed() and not self.sent.unsent()


class Handle(NotAVariable):
    """Stands for a dataset on the nodes. Inside a step, it turns into that dataset."""

    def _steps_for_nodes(self) -> BuildSteps:
        raise NotImplementedError


@dataclass
class PackedObject:
    """An object packed for the nodes. Its buffers are still the user's own memory."""

    payload: Payload
    handles: dict[BuildSteps, Handle]
    referenced: ReferencedCode

    def snapshot(self, options: PoolOptions) -> Payload:
        """A copy that the user's later changes can't reach, however late it is sent."""
        size, limit = self.payload.size, options.max_message_bytes
        if size > limit:
            raise RpcLoaderError(too_large("An upload", size, int(limit)))
        return self.payload.snapshot()


def pack_object(obj: object, is_step: bool = False) -> PackedObject:
    _send_spawned_main_by_value()
    try:
        return _pack_object(obj, is_step)
    except Exception as error:
        unpicklable = find_unpicklable(obj, "", partial(_pack_object, is_step=is_step))
        _explain(error, f"{unpicklable} can't be pickled to go to the nodes")
        raise


def _pack_object(obj: object, is_step: bool) -> PackedObject:
    handles: dict[BuildSteps, Handle] = {}
    sentinels = Sentinels()

    def replace_handle(part: Any) -> Reduction | None:
        if not isinstance(part, Handle):
            return sentinels.reduce(part)
        build_steps = part._steps_for_nodes()
        handles[build_steps] = part
        return steps.stored_dataset, (build_steps.key,)

    pickler = RequestPickler(replace_handle, share_globals=is_step)
    return PackedObject(pickler.pack(obj), handles, pickler.referenced)


def _explain(error: Exception, finding: str) -> None:
    remedy = "Create it on first use, leave it out in __getstate__, or build it on the nodes."
    if len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{finding}: {error.args[0]}. {remedy}",)
    else:
        add_note(error, f"{finding}. {remedy}")


def _send_spawned_main_by_value() -> None:
    """In a spawned process the script goes by this name, which cloudpickle takes for a module."""
    main = sys.modules.get("__mp_main__")
    if main is not None and main.__name__ == "__mp_main__":
        cloudpickle.register_pickle_by_value(main)


def _process_settings() -> ProcessSettings:
    try:
        folder = os.getcwd()
    except FileNotFoundError:
        folder = None
    argv = tuple(sys.argv)
    return ProcessSettings(
        rank_variables(), folder, argv, torch.get_default_dtype(), process_group()
    )


def _with_code(
    base: BuildSteps, referenced: ReferencedCode, options: PoolOptions, watch: bool
) -> BuildSteps:
    """`base` in this process's present settings. It has no more steps if nothing is new."""

    def collect(functions: list[types.FunctionType]) -> dict[str, Source]:
        return {} if options.ship is None else user_modules.collect(functions, options.ship)

    found = collect(referenced.functions_by_value)
    modules = {name: source for name, source in found.items() if base.modules.get(name) != source}
    # A reloaded module is imported anew on the nodes too.
    sent = base.sent.without(modules)
    finder = find_globals.GlobalsFinder(sent, found, options.max_message_bytes / 2, watch)
    finder.follow(referenced)
    if functions := ReferencedCode(finder.by_value, []).functions_by_value:
        modules |= {n: source for n, source in collect(functions).items() if n not in found}
    if not modules and not finder.variables and base.has_current_code():
        return replace(base, sent=finder.sent)
    settings = _process_settings()
    step = pack_request(steps.Environment(modules, settings, finder.variables)).snapshot()
    step.classes = tuple(kind for kind in finder.by_value if isinstance(kind, type))
    modules = base.modules | found | modules
    return base.followed_by(step, modules=modules, settings=settings, sent=finder.sent)


class CodeForCalls:
    """Build steps with no dataset, which grow by the code that calls have come to need."""

    def __init__(self, options: PoolOptions) -> None:
        self.build_steps = BuildSteps()
        self._options = options
        self._modules_seen = 0
        self._seen: weakref.WeakSet[object] = weakref.WeakSet()

    def cover(self, referenced: ReferencedCode) -> tuple[Payload, ...]:
        """The steps that it took."""
        before = self.build_steps
        # Each lambda is a new object, but with the same code.
        named = [
            getattr(code, "__code__", code) for code in referenced.by_value + referenced.by_name
        ]
        if (
            len(sys.modules) != self._modules_seen
            or not self._seen.issuperset(named)
            or not before.has_current_code()
        ):
            self.build_steps = _with_code(before, referenced, self._options, watch=False)
            self._modules_seen = len(sys.modules)
            self._seen.update(named)
        return self.build_steps.steps[len(before.steps) :]


def extend(base: BuildSteps, step: PackedObject, options: PoolOptions) -> BuildSteps:
    ready = base
    needed = [build_steps for build_steps in step.handles if build_steps.key not in base.stored]
    if needed and base.steps:
        ready = _store(ready, base.key)
    for build_steps in needed:
        if build_steps.key not in ready.stored:
            joined = BuildSteps(
                (*ready.steps, *build_steps.steps),
                ready.modules | build_steps.modules,
                build_steps.settings,
                ready.sent | build_steps.sent,
                ready.stored | build_steps.stored,
            )
            ready = _store(joined, build_steps.key)
    if needed and base.steps:
        ready = ready.followed_by(
            pack_request(steps.Construct(steps.stored_dataset, (base.key,), {}))
        )
    return _with_code(ready, step.referenced, options, watch=True).followed_by(
        step.snapshot(options)
    )


def _store(build_steps: BuildSteps, key: str) -> BuildSteps:
    return build_steps.followed_by(
        pack_request(steps.StoreDataset(key)), stored=build_steps.stored | {key}
    )
