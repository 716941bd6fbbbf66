"""Stands in for a worker's process, inside the trainer, for `workers="inline"`."""

import bdb
import contextlib
import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch.utils.data import get_worker_info

from rpcloader.introspection.object_graph import is_a
from rpcloader.net.addresses import INLINE
from rpcloader.net.messages import Description, Failure, Ready, Timing
from rpcloader.net.pool_options import Env
from rpcloader.payload import exceptions, steps
from rpcloader.payload.pickling import Payload
from rpcloader.payload.variables import MISSING
from rpcloader.torch_compat import torch_internals
from rpcloader.torch_compat.generators import restorer_of
from rpcloader.torch_compat.seeding import GLOBAL_GENERATORS, seed_all
from rpcloader.trainer.scheduling.records import ReceivedResult
from rpcloader.trainer.step_storage import Step
from rpcloader.usercode.capture import user_modules
from rpcloader.usercode.loading.dataset_host import BuildingHost, datasets_set_aside
from rpcloader.usercode.loading.held_generators import find_generators
from rpcloader.usercode.loading.responder import Responder
from rpcloader.usercode.local_copy import LocalCopy

GeneratorRestorers = list[Callable[[], object]]
# The checksums of the `setup` functions that have run. Each runs once in a process, and all inline
# workers share this one.
_setups_run: set[int] = set()


@dataclass
class InlineResult(ReceivedResult):
    # The original exception, whose frames a debugger can still go into.
    error: Exception | None = None


class _InlineHost(BuildingHost):
    """A host inside the trainer, which has the user's modules and settings already."""

    def __init__(self, env: Env) -> None:
        super().__init__()
        self.copy = LocalCopy()
        self.shared_copies = self.copy.shared_copies
        self._sources: dict[str, steps.Source] = {}
        # The variables in which the worker differs from the trainer: the pool's `env`, and what
        # `worker_init_fn` has assigned. Each entry holds the value that is not in place just now.
        self._own_variables: dict[tuple[ModuleType | None, str], object] = {
            (None, name): value for name, value in env if value is not None
        }

    def enter(self, environment: steps.Environment) -> None:
        self._sources |= environment.modules
        for variable in environment.variables:
            self.copy.assign(variable)

    def set_up(self, setup: steps.Setup) -> None:
        if setup.digest not in _setups_run:
            setup.fn()
            _setups_run.add(setup.digest)

    def start_worker(self, worker: int, workers: int, seed: int) -> None:
        before = {module: dict(_variables_of(module)) for module in (None, *self.user_modules())}
        try:
            super().start_worker(worker, workers, seed)
        finally:
            for module, old in before.items():
                now = _variables_of(module)
                for name in {*old, *now}:
                    was, value = old.get(name, MISSING), now.get(name, MISSING)
                    is_same = value is was if module else value == was
                    if not (is_same or is_a(value, ModuleType)):
                        self._own_variables.setdefault((module, name), was)

    def swap_variables(self) -> None:
        """Puts the worker's values in place of the trainer's, or the other way round."""
        for (module, name), value in self._own_variables.items():
            variables = _variables_of(module)
            self._own_variables[module, name] = variables.get(name, MISSING)
            if value is MISSING:
                variables.pop(name, None)
            else:
                variables[name] = value

    def user_modules(self) -> list[ModuleType]:
        """Lists only the modules that a node would have, so that the same generators are found."""
        names = user_modules.imported_with(self.copy.modules_named, self._sources)
        return [sys.modules[name] for name in sorted(names) if name in sys.modules]


class InlineWorker:
    """Builds its own copy of the dataset. Between requests, the trainer has its own state back."""

    def __init__(
        self, build_steps: tuple[Step, ...], env: Env, earlier_states: GeneratorRestorers | None
    ) -> None:
        """With `earlier_states`, the generators start as an earlier worker's did, as in a fork."""
        self._host = host = _InlineHost(env)
        self._generators = list(GLOBAL_GENERATORS.values())
        self._own_states: GeneratorRestorers = []
        self._info: object = None
        try:
            for step in build_steps:
                self._apply(step)
        finally:
            datasets_set_aside.clear()
        with self._as_the_worker():
            self.description: Description = host.describe()
        self.states_as_built = self._own_states = earlier_states or self._own_states
        self.is_used = False
        self._responder = Responder(host, 0, 1)

    def _apply(self, packed: Step) -> None:
        host, known = self._host, len(self._host.copy.modules_named)
        with self._as_the_worker():
            seed_all(0)
            step = host.copy.unpack(packed.load())
        if isinstance(step, steps.Import):
            host.copy.modules_named.update(step.modules)
        if len(host.copy.modules_named) > known:
            found = [generator for _, generator in find_generators({}, host.user_modules())]
            self._generators = [*GLOBAL_GENERATORS.values(), *found]
        with self._as_the_worker():
            host.apply(step)

    def answer(self, request: Payload) -> InlineResult:
        ready, started = Ready(0, Failure("", "", b""), Timing()), time.perf_counter()
        result = InlineResult(INLINE, sys.executable, 1, ready.timing, None)
        try:
            with self._as_the_worker():
                if not self.is_used:
                    self.is_used = True
                    seed_all(secrets.randbits(63))
                payload = self._responder.answer(self._host.copy.unpack(request), ready)
        except bdb.BdbQuit:
            raise  # The user has quit the debugger, which is no fault of a sample's.
        except Exception as error:
            result.error, result.failure = error, exceptions.capture(error)
            result.failure.index = self._host.failed_index
            self._host.copy.give_original_class(error)
        else:
            result.head, result.decoded_bytes = payload.head, payload.size
            result.buffers = [torch.from_numpy(buffer.data.copy()) for buffer in payload.buffers]
        result.stream_report = ready.stream_report
        ready.timing.fetch_s = time.perf_counter() - started - ready.timing.collate_s
        return result

    def close(self) -> None:
        """Drops the dataset as this worker, since a half-read stream runs its `finally` blocks."""
        with self._as_the_worker():
            del self._responder
            self._host.dataset = self._host.loader = None

    @contextlib.contextmanager
    def _as_the_worker(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for generator in self._generators:
                undo.callback(restorer_of(generator))
            for restore in self._own_states:
                restore()
            # A node's workers have one thread, and sums depend on how they are split.
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
            # The caller may be inside a training step, whose modes no node has.
            undo.enter_context(torch.autocast("cpu", enabled=False))
            undo.enter_context(torch.inference_mode(False))
            undo.enter_context(torch.set_grad_enabled(True))
            if torch.get_default_device().type != "cpu":
                undo.enter_context(torch.device("cpu"))
            self._host.swap_variables()
            undo.callback(self._host.swap_variables)
            undo.enter_context(torch_internals.as_a_worker(self._info))
            try:
                yield
            finally:
                self._info = get_worker_info()
                self._own_states = [restorer_of(generator) for generator in self._generators]


def _variables_of(module: ModuleType | None) -> MutableMapping[str, Any]:
    """Returns the module's globals, or the environment if `module` is None."""
    return vars(module) if module else os.environ
