"""Keeps the process's own settings out of pickled handles, which end up in checkpoints.

Environment variables, `sys.argv` and the state of configuration libraries may hold secrets. A
pickle leaves them out, and the process that unpickles it supplies its own.
"""

import pickletools
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from rpcloader.net.pool_options import PoolOptions
from rpcloader.payload.pickling import pack_request, unpack_request
from rpcloader.payload.steps import Environment, ProcessSettings
from rpcloader.stored_names import find
from rpcloader.trainer.client import build_keys
from rpcloader.trainer.client.building import BuildSteps
from rpcloader.trainer.step_storage import Step
from rpcloader.usercode.capture import process_settings
from rpcloader.usercode.capture.change_tracking import SentGlobals
from rpcloader.usercode.capture.find_globals import GlobalsFinder
from rpcloader.usercode.library_settings import is_configuration


def without_settings(build_steps: BuildSteps) -> BuildSteps:
    steps = list(build_steps.steps)
    for position, environment in _environments(build_steps):
        kept = environment.settings
        settings = ProcessSettings({}, kept.folder, (), kept.default_dtype, None)
        variables = [
            variable._replace(places=places)
            for variable in environment.variables
            if (places := [where for where in variable.places if not is_configuration(where)])
        ]
        bare = Environment(environment.modules, settings, variables)
        steps[position] = _in_place_of(steps[position], bare)
    return replace(build_steps, steps=tuple(steps), settings=None)


def with_own_settings(build_steps: BuildSteps, options: PoolOptions) -> BuildSteps:
    """Undoes `without_settings`, from this process's environment, `sys.argv` and libraries."""
    own = settings = process_settings.current(build_steps.words, options)
    finder = GlobalsFinder(SentGlobals(), (), options.max_message_bytes / 2, True, options.per_node)
    finder.follow_configuration()
    steps, configuration = list(build_steps.steps), finder.variables
    classes = tuple(kind for kind in finder.by_value if isinstance(kind, type))
    for position, (modules, kept, variables) in _environments(build_steps):
        settings = own._replace(folder=kept.folder, default_dtype=kept.default_dtype)
        whole = Environment(modules, settings, [*variables, *configuration])
        steps[position] = _in_place_of(steps[position], whole, classes)
    # Ranks that open one pickle may share its build only if they add the same settings.
    added = Environment({}, own, configuration)
    key = build_keys.after(build_steps.key, pack_request(added), build_keys.without_rank(added))
    sent = build_steps.sent | finder.sent
    return replace(build_steps, steps=tuple(steps), settings=settings, sent=sent, key=key)


def _environments(build_steps: BuildSteps) -> Iterator[tuple[int, Environment]]:
    """Yields the Environment steps. Unpickling any other step could run the user's code."""
    for position, step in enumerate(build_steps.steps):
        payload = step.load()
        # A step's pickle starts with a module and a name. Those are its class's in a stored pickle
        # of version 2, and otherwise those of `stored_names.find`, which the class's name follows.
        arguments: Iterator[Any] = (argument for _, argument, _ in pickletools.genops(payload.head))
        texts = (text for text in arguments if isinstance(text, str))
        _, name = islice(texts, 2)
        if (next(texts) if name == find.__name__ else name) == Environment.__name__:
            yield (
                position,
                unpack_request(payload.head, [bytearray(b.data.data) for b in payload.buffers]),
            )


def _in_place_of(step: Step, environment: Environment, classes: tuple[type, ...] = ()) -> Step:
    payload = pack_request(environment).snapshot()
    payload.classes = (*step.load().classes, *classes)
    return Step(payload)
