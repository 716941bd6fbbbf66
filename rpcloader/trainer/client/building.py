"""The steps that make a dataset on a node. A changed dataset is the old steps plus one more.

So any node can build any version from nothing, and a node that has an earlier version forks that.
"""

import sys
import types
import uuid
import weakref
from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import cloudpickle

from rpcloader.errors import RpcLoaderError, warn_user
from rpcloader.introspection.functions import SCRIPT_NAMES
from rpcloader.introspection.object_graph import find_unpicklable, is_a
from rpcloader.net.messages import too_large
from rpcloader.net.pool_options import PoolOptions
from rpcloader.payload import steps
from rpcloader.payload.buffers.tensors import Reduction
from rpcloader.payload.comparison.checksums import checksum_of
from rpcloader.payload.exceptions import add_note
from rpcloader.payload.long_lists import LongLists
from rpcloader.payload.pickling import Payload, ReferencedCode, RequestPickler, pack_request
from rpcloader.payload.reducers import reduce_inherited
from rpcloader.payload.requests import unchanged
from rpcloader.payload.steps import ProcessSettings, Source
from rpcloader.stored_names import stable_name, with_renamed_fields
from rpcloader.torch_compat.ranks import job_name
from rpcloader.trainer.client import build_keys
from rpcloader.trainer.scheduling.deployment_spec import Sharing
from rpcloader.trainer.step_storage import Step
from rpcloader.usercode.capture import (
    find_globals,
    process_settings,
    shared_state,
    user_modules,
)
from rpcloader.usercode.capture.change_tracking import SentGlobals
from rpcloader.usercode.capture.pickle_by_reference import NotAVariable, Singletons
from rpcloader.usercode.loading.dataset_host import dataset_set_aside

_ON_EVERY_NODE = {
    *("torch", "numpy", "rpcloader", "cloudpickle"),
    *SCRIPT_NAMES,
    *sys.stdlib_module_names,
}


@stable_name
@dataclass(frozen=True, eq=False)
class BuildSteps:
    """One version of a dataset, as data. It never changes, and is the same on any pool."""

    steps: tuple[Step, ...] = ()
    # What a process that has applied the steps holds, so that later ones add only what is new.
    modules: dict[str, Source] = field(default_factory=dict)
    settings: ProcessSettings | None = None
    sent: SentGlobals = field(default_factory=SentGlobals)
    set_aside: frozenset[str] = frozenset()
    # The words in the code so far that could name an environment variable.
    words: frozenset[str] = frozenset()
    has_setup: bool = False
    # The name of this version. See build_keys.py.
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __setstate__(self, state: dict[str, Any]) -> None:
        renamed = {"surroundings": "settings", "shelved": "set_aside", "stored": "set_aside"}
        with_renamed_fields(**renamed)(self, state)
        # Format version 1 held bare payloads.
        vars(self)["steps"] = tuple(Step(s) if type(s) is Payload else s for s in state["steps"])

    def followed_by(
        self, step: Payload, same_on_all_ranks: Payload | None = None, **changes: Any
    ) -> "BuildSteps":
        """Adds a step. `same_on_all_ranks` is that step without the rank, if it has one."""
        key = build_keys.after(self.key if self.steps else "", step, same_on_all_ranks)
        return replace(self, steps=(*self.steps, Step(step)), key=key, **changes)

    def sharing(self) -> Sharing | None:
        """Returns what lets a node use one build for all ranks of this job, if it has several."""
        job, settings = job_name(), self.settings
        if not job or settings is None:
            return None
        variables = {n: v for n, v in settings.environ.items() if n in steps.PER_RANK_VARIABLES}
        return Sharing(f"{job} {self.key}", pack_request(steps.Rank(variables, settings.group)))

    def has_current_settings(self, options: PoolOptions) -> bool:
        return self.settings == process_settings.current(self.words, options)

    def has_current_code(self, options: PoolOptions) -> bool:
        return self.has_current_settings(options) and not user_modules.was_reloaded(self.modules)

    def is_current(self, options: PoolOptions) -> bool:
        return self.has_current_code(options) and not self.sent.changed() and not self.sent.unsent()


class Handle(NotAVariable):
    """Stands for a dataset on the nodes. Inside a step, it turns into that dataset."""

    def _steps_for_nodes(self) -> BuildSteps:
        raise NotImplementedError


class StaysInTrainer:
    """Is pickled for the nodes as None. A loader is pickled if `collate_fn` is its own method."""


@dataclass
class PackedObject:
    """An object packed for the nodes. Its buffers are still the user's own memory."""

    payload: Payload
    handles: dict[BuildSteps, Handle]
    referenced: ReferencedCode

    def snapshot(self, options: PoolOptions) -> Payload:
        """Returns a copy that the user's later changes can't reach, however late it is sent."""
        size, limit = self.payload.size, options.max_message_bytes
        if size > limit:
            raise RpcLoaderError(too_large("An upload", size, int(limit)))
        return self.payload.snapshot()


def pack_object(
    obj: object, is_step: bool = False, long_lists: LongLists | None = None
) -> PackedObject:
    _send_spawned_main_by_value()
    try:
        packed = _pack_object(obj, is_step, long_lists)
    except RpcLoaderError:
        raise  # A handle in the object has refused, and its error says why.
    except Exception as error:
        unpicklable = find_unpicklable(obj, "", partial(_pack_object, is_step=is_step))
        _explain(error, f"{unpicklable} can't be pickled to go to the nodes")
        raise
    shared_state.name_shared_parts(packed.payload, obj, "")
    return packed


def _pack_object(obj: object, is_step: bool, long_lists: LongLists | None = None) -> PackedObject:
    handles: dict[BuildSteps, Handle] = {}
    singletons = Singletons()

    def replace_handle(part: Any) -> Reduction | None:
        if is_a(part, StaysInTrainer):
            return unchanged, (None,)
        if not is_a(part, Handle):
            shared_state.refuse_if_tied_to_machine(part)
            return (reduce_inherited(part) if is_step else None) or singletons.reduce(part)
        build_steps = part._steps_for_nodes()
        handles[build_steps] = part
        return dataset_set_aside, (build_steps.key,)

    pickler = RequestPickler(replace_handle, is_step=is_step)
    if long_lists:
        pickler.persistent_id = long_lists.persistent_id
    return PackedObject(pickler.pack(obj), handles, pickler.referenced)


def _explain(error: Exception, finding: str) -> None:
    remedy = (
        "Have __getstate__ put None in its place, and make it on first use. Making it on first "
        "use is not enough alone once this process has read a sample. Or build the dataset on the "
        "nodes, with RemoteDataset."
    )
    if isinstance(error, shared_state.SharedStateError):
        error.args = (f"{finding}: {error}",)
    elif len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{finding}: {error.args[0]}. {remedy}",)
    else:
        add_note(error, f"{finding}. {remedy}")


def _send_spawned_main_by_value() -> None:
    """A spawned process calls its script __mp_main__, which cloudpickle would pickle by name."""
    main = sys.modules.get("__mp_main__")
    if main is not None and main.__name__ == "__mp_main__":
        cloudpickle.register_pickle_by_value(main)


def _with_code(
    base: BuildSteps, referenced: ReferencedCode, options: PoolOptions, watch: bool
) -> BuildSteps:
    """Extends `base` by a step with the code, globals and settings that are new, if any are."""

    def collect(functions: list[types.FunctionType], but: Container[str] = ()) -> dict[str, Source]:
        return {} if options.ship is None else user_modules.collect(functions, options.ship, but)

    found = collect(referenced.functions_by_value)
    modules = {name: source for name, source in found.items() if base.modules.get(name) != source}
    # A reloaded module is imported anew on the nodes too.
    sent = base.sent.without(modules)
    finder = find_globals.GlobalsFinder(
        sent, found, options.max_message_bytes / 2, watch, options.per_node
    )
    finder.follow(referenced)
    if functions := ReferencedCode(finder.by_value, []).functions_by_value:
        modules |= collect(functions, but=found)
    words = base.words.union(
        user_modules.words_in(found | modules),
        *map(process_settings.words_of, referenced.functions_by_value + functions),
    )
    base = replace(base, words=words, sent=finder.sent)
    if not modules and not finder.variables and base.has_current_code(options):
        return base
    settings = process_settings.current(words, options)
    environment = steps.Environment(dict(sorted(modules.items())), settings, finder.variables)
    step = replace(pack_request(environment), shared=tuple(finder.shared)).snapshot()
    step.classes = tuple(kind for kind in finder.by_value if isinstance(kind, type))
    modules = base.modules | found | modules
    return base.followed_by(
        step, build_keys.without_rank(environment), modules=modules, settings=settings
    )


def _with_setup(base: BuildSteps, options: PoolOptions, watch: bool) -> BuildSteps:
    if options.setup is None or base.has_setup:
        return base
    digest = checksum_of(pack_object(options.setup).payload)
    step = pack_object(steps.Setup(options.setup, digest), is_step=True)
    ready = _with_code(base, step.referenced, options, watch)
    return ready.followed_by(step.snapshot(options), has_setup=True)


class CodeForCalls:
    """Build steps with no dataset, which grow by the code that calls have come to need."""

    def __init__(self, options: PoolOptions) -> None:
        self.build_steps = BuildSteps()
        self._options = options
        self._modules_seen = 0
        self._was_reloaded: Callable[[], bool] = user_modules.reload_check({})
        self._seen: weakref.WeakSet[object] = weakref.WeakSet()

    def cover(self, referenced: ReferencedCode) -> tuple[Step, ...]:
        """Extends the build steps to cover the referenced code, and returns the new steps."""
        before = self.build_steps
        # Each lambda is a new object, but with the same code.
        named = [
            getattr(code, "__code__", code) for code in referenced.by_value + referenced.by_name
        ]
        if (
            len(sys.modules) != self._modules_seen
            or not self._seen.issuperset(named)
            or not before.has_current_settings(self._options)
            or self._was_reloaded()
        ):
            ready = _with_setup(before, self._options, watch=False)
            self.build_steps = _with_code(ready, referenced, self._options, watch=False)
            self._was_reloaded = user_modules.reload_check(self.build_steps.modules)
            self._modules_seen = len(sys.modules)
            self._seen.update(named)
        return self.build_steps.steps[len(before.steps) :]


def imports_for(step: PackedObject, options: PoolOptions) -> BuildSteps | None:
    """Returns steps that only import what `step` needs, for later versions to be forked from."""
    modules = modules_named_in(step)
    if not modules or step.handles:
        return None
    ready = _with_code(_with_setup(BuildSteps(), options, True), step.referenced, options, True)
    return ready.followed_by(pack_request(steps.Import(modules)))


def modules_named_in(step: PackedObject) -> tuple[str, ...]:
    """Lists the modules that `step` names, apart from those that every node has imported."""
    code = step.referenced.by_name
    names = (each.__name__ if is_a(each, types.ModuleType) else each.__module__ for each in code)
    return tuple(dict.fromkeys(name for name in names if _needs_importing(name)))


def _needs_importing(module: str | None) -> bool:
    return module in sys.modules and str(module).partition(".")[0] not in _ON_EVERY_NODE


def extend(base: BuildSteps, step: PackedObject, options: PoolOptions) -> BuildSteps:
    """Extends `base` by all that `step` needs, and then by `step`."""
    return prepared_for(base, step, options).followed_by(step.snapshot(options))


def prepared_for(base: BuildSteps, step: PackedObject, options: PoolOptions) -> BuildSteps:
    """Extends `base` by the datasets of the handles in `step`, and the code that `step` needs."""
    ready = base
    needed = [handle for handle in step.handles if handle.key not in base.set_aside]
    if needed and base.steps:
        ready = _set_aside(ready, base.key)
    if not any(handle.has_setup for handle in needed):
        ready = _with_setup(ready, options, watch=True)
    for handle in needed:
        if handle.key not in ready.set_aside:
            ready = _set_aside(_joined(ready, handle), handle.key)
    if needed and base.steps:
        restore_base = steps.Construct(dataset_set_aside, (base.key,), {})
        ready = ready.followed_by(pack_request(restore_base))
    coded = _with_code(ready, step.referenced, options, watch=True)
    _warn_of_old_code(ready.modules if base.steps or needed else {}, coded.modules)
    return coded


def _joined(first: BuildSteps, second: BuildSteps) -> BuildSteps:
    return BuildSteps(
        (*first.steps, *second.steps),
        first.modules | second.modules,
        second.settings,
        first.sent | second.sent,
        first.set_aside | second.set_aside,
        first.words | second.words,
        first.has_setup or second.has_setup,
        build_keys.joined(first.key if first.steps else "", second.key),
    )


def _warn_of_old_code(built_with: dict[str, Source], now: dict[str, Source]) -> None:
    changed = [name for name, source in built_with.items() if now[name].text != source.text]
    if changed:
        warn_user(
            f"{', '.join(changed)} has been reloaded since a RemoteDataset was built, and that "
            "dataset goes on with the old code. To use the new code, make a new RemoteDataset."
        )


def _set_aside(build_steps: BuildSteps, key: str) -> BuildSteps:
    return build_steps.followed_by(
        pack_request(steps.SetAside(key)), set_aside=build_steps.set_aside | {key}
    )
