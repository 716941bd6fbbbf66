"""The steps that make a dataset on a node. A changed dataset is the old steps plus one more.

Any node can so reach any version from nothing, and one that has an earlier version forks it.
"""

import os
import sys
import types
import uuid
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from rpcloader.errors import RpcLoaderError
from rpcloader.trainer import shipping
from rpcloader.trainer.options import PoolOptions
from rpcloader.trainer.ranks import rank_variables
from rpcloader.wire import requests
from rpcloader.wire.codec import Packed, RequestPickler, pack_request
from rpcloader.wire.culprit import name_culprit
from rpcloader.wire.failures import add_note
from rpcloader.wire.messages import too_large
from rpcloader.wire.requests import Source
from rpcloader.wire.tensors import Reduction

Surroundings = tuple[dict[str, str | None], str | None]


@dataclass(frozen=True, eq=False)
class Recipe:
    steps: tuple[Packed, ...] = ()
    # The state of a process that has applied them.
    modules: dict[str, Source] = field(default_factory=dict)
    surroundings: Surroundings | None = None
    shelved: frozenset[str] = frozenset()
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    def is_current(self) -> bool:
        return self.surroundings == _surroundings() and not shipping.was_reloaded(self.modules)


class Handle:
    """Stands for a dataset on the nodes. Inside a step, it turns into that dataset."""

    def _recipe_for_nodes(self) -> Recipe:
        raise NotImplementedError


@dataclass
class Draft:
    """An object packed for the nodes. Its buffers are still the user's own memory."""

    packed: Packed
    handles: dict[Recipe, Handle]
    functions: list[types.FunctionType]

    def snapshot(self, options: PoolOptions) -> Packed:
        """A copy that the user's later changes can't reach, however late it is sent."""
        size, limit = self.packed.size, options.max_message_bytes
        if size > limit:
            raise RpcLoaderError(too_large("An upload", size, int(limit)))
        return self.packed.snapshot()


def draft(obj: object) -> Draft:
    _send_spawned_main_by_value()
    try:
        return _draft(obj)
    except Exception as error:
        culprit = name_culprit(obj, "", _draft)
        _explain(error, f"{culprit} can't be pickled to go to the nodes")
        raise


def _draft(obj: object) -> Draft:
    handles: dict[Recipe, Handle] = {}

    def replace(part: Any) -> Reduction | None:
        if not isinstance(part, Handle):
            return None
        recipe = part._recipe_for_nodes()
        handles[recipe] = part
        return requests.from_shelf, (recipe.key,)

    pickler = RequestPickler(replace)
    return Draft(pickler.pack(obj), handles, pickler.functions_by_value)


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
        return rank_variables(), os.getcwd()
    except FileNotFoundError:
        return rank_variables(), None


def with_code(base: Recipe, functions: list[types.FunctionType], options: PoolOptions) -> Recipe:
    """`base` in this process's present surroundings. The same object if nothing is new."""
    found = {} if options.ship is None else shipping.collect(functions, options.ship)
    modules = {name: source for name, source in found.items() if base.modules.get(name) != source}
    surroundings = _surroundings()
    if not modules and surroundings == base.surroundings and base.is_current():
        return base
    step = pack_request(requests.Environment(modules, *surroundings))
    return Recipe((*base.steps, step), {**base.modules, **found}, surroundings, base.shelved)


def extend(base: Recipe, step: Draft, options: PoolOptions) -> Recipe:
    steps, shelved = list(base.steps), set(base.shelved)
    modules, surroundings = dict(base.modules), base.surroundings
    needed = [recipe for recipe in step.handles if recipe.key not in shelved]
    if needed and steps:
        steps.append(pack_request(requests.Shelve(base.key)))
        shelved.add(base.key)
    for recipe in needed:
        if recipe.key not in shelved:
            steps += [*recipe.steps, pack_request(requests.Shelve(recipe.key))]
            shelved |= {recipe.key, *recipe.shelved}
            modules.update(recipe.modules)
            surroundings = recipe.surroundings
    if needed and base.steps:
        steps.append(pack_request(requests.Construct(requests.from_shelf, (base.key,), {})))
    ready = Recipe(tuple(steps), modules, surroundings, frozenset(shelved))
    ready = with_code(ready, step.functions, options)
    return Recipe(
        (*ready.steps, step.snapshot(options)), ready.modules, ready.surroundings, ready.shelved
    )
