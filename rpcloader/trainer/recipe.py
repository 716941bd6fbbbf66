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
from rpcloader.trainer import shipping, variables
from rpcloader.trainer.options import PoolOptions
from rpcloader.trainer.ranks import process_group, rank_variables
from rpcloader.trainer.references import NotAVariable, Sentinels
from rpcloader.trainer.stamps import Sent
from rpcloader.wire import requests
from rpcloader.wire.codec import Mentions, Packed, RequestPickler, pack_request
from rpcloader.wire.culprit import name_culprit
from rpcloader.wire.failures import add_note
from rpcloader.wire.messages import too_large
from rpcloader.wire.requests import Source, Surroundings
from rpcloader.wire.tensors import Reduction


@dataclass(frozen=True, eq=False)
class Recipe:
    steps: tuple[Packed, ...] = ()
    # The state of a process that has applied them.
    modules: dict[str, Source] = field(default_factory=dict)
    surroundings: Surroundings | None = None
    sent: Sent = field(default_factory=Sent)
    shelved: frozenset[str] = frozenset()
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    def followed_by(self, step: Packed, **changes: Any) -> "Recipe":
        return replace(self, steps=(*self.steps, step), key=uuid.uuid4().hex, **changes)

    def has_current_code(self) -> bool:
        return self.surroundings == _surroundings() and not shipping.was_reloaded(self.modules)

    def is_current(self) -> bool:
        return self.has_current_code() and not self.sent.changed() and not self.sent.unstamped()


class Handle(NotAVariable):
    """Stands for a dataset on the nodes. Inside a step, it turns into that dataset."""

    def _recipe_for_nodes(self) -> Recipe:
        raise NotImplementedError


@dataclass
class Draft:
    """An object packed for the nodes. Its buffers are still the user's own memory."""

    packed: Packed
    handles: dict[Recipe, Handle]
    mentions: Mentions

    def snapshot(self, options: PoolOptions) -> Packed:
        """A copy that the user's later changes can't reach, however late it is sent."""
        size, limit = self.packed.size, options.max_message_bytes
        if size > limit:
            raise RpcLoaderError(too_large("An upload", size, int(limit)))
        return self.packed.snapshot()


def draft(obj: object, is_step: bool = False) -> Draft:
    _send_spawned_main_by_value()
    try:
        return _draft(obj, is_step)
    except Exception as error:
        culprit = name_culprit(obj, "", partial(_draft, is_step=is_step))
        _explain(error, f"{culprit} can't be pickled to go to the nodes")
        raise


def _draft(obj: object, is_step: bool) -> Draft:
    handles: dict[Recipe, Handle] = {}
    sentinels = Sentinels()

    def shelve(part: Any) -> Reduction | None:
        if not isinstance(part, Handle):
            return sentinels.reduce(part)
        recipe = part._recipe_for_nodes()
        handles[recipe] = part
        return requests.from_shelf, (recipe.key,)

    pickler = RequestPickler(shelve, share_globals=is_step)
    return Draft(pickler.pack(obj), handles, pickler.mentions)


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


def _surroundings() -> Surroundings:
    try:
        folder = os.getcwd()
    except FileNotFoundError:
        folder = None
    argv = tuple(sys.argv)
    return Surroundings(rank_variables(), folder, argv, torch.get_default_dtype(), process_group())


def _with_code(base: Recipe, mentions: Mentions, options: PoolOptions, watch: bool) -> Recipe:
    """`base` in this process's present surroundings. It has no more steps if nothing is new."""

    def collect(functions: list[types.FunctionType]) -> dict[str, Source]:
        return {} if options.ship is None else shipping.collect(functions, options.ship)

    found = collect(mentions.functions_by_value)
    modules = {name: source for name, source in found.items() if base.modules.get(name) != source}
    # A reloaded module is imported anew on the nodes too.
    sent = base.sent.without(modules)
    survey = variables.Survey(sent, found, options.max_message_bytes / 2, watch)
    survey.follow(mentions)
    if functions := Mentions(survey.by_value, []).functions_by_value:
        modules |= {n: source for n, source in collect(functions).items() if n not in found}
    if not modules and not survey.variables and base.has_current_code():
        return replace(base, sent=survey.sent)
    surroundings = _surroundings()
    step = pack_request(requests.Environment(modules, surroundings, survey.variables)).snapshot()
    step.classes = tuple(kind for kind in survey.by_value if isinstance(kind, type))
    modules = base.modules | found | modules
    return base.followed_by(step, modules=modules, surroundings=surroundings, sent=survey.sent)


class CodeForCalls:
    """A recipe with no dataset, which grows by the code that calls have come to need."""

    def __init__(self, options: PoolOptions) -> None:
        self.recipe = Recipe()
        self._options = options
        self._modules_seen = 0
        self._seen: weakref.WeakSet[object] = weakref.WeakSet()

    def cover(self, mentions: Mentions) -> tuple[Packed, ...]:
        """The steps that it took."""
        before = self.recipe
        # Each lambda is a new object, but with the same code.
        named = [getattr(code, "__code__", code) for code in mentions.by_value + mentions.by_name]
        if (
            len(sys.modules) != self._modules_seen
            or not self._seen.issuperset(named)
            or not before.has_current_code()
        ):
            self.recipe = _with_code(before, mentions, self._options, watch=False)
            self._modules_seen = len(sys.modules)
            self._seen.update(named)
        return self.recipe.steps[len(before.steps) :]


def extend(base: Recipe, step: Draft, options: PoolOptions) -> Recipe:
    ready = base
    needed = [recipe for recipe in step.handles if recipe.key not in base.shelved]
    if needed and base.steps:
        ready = _shelve(ready, base.key)
    for recipe in needed:
        if recipe.key not in ready.shelved:
            joined = Recipe(
                (*ready.steps, *recipe.steps),
                ready.modules | recipe.modules,
                recipe.surroundings,
                ready.sent | recipe.sent,
                ready.shelved | recipe.shelved,
            )
            ready = _shelve(joined, recipe.key)
    if needed and base.steps:
        ready = ready.followed_by(
            pack_request(requests.Construct(requests.from_shelf, (base.key,), {}))
        )
    return _with_code(ready, step.mentions, options, watch=True).followed_by(step.snapshot(options))


def _shelve(recipe: Recipe, key: str) -> Recipe:
    return recipe.followed_by(pack_request(requests.Shelve(key)), shelved=recipe.shelved | {key})
