"""Keeps a loader's connections and imports for a minute after it ends, for the next loader.

Many programs make a new loader for each epoch, fold or trial. What is kept on the nodes is only the
template that has imported the dataset's modules, and never the dataset or a worker. The next loader
is forked from that template just as a changed dataset of one loader is, and so is sent the globals
that have changed since.
"""

import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from rpcloader.net.pool_options import PoolOptions
from rpcloader.trainer.client.building import BuildSteps
from rpcloader.trainer.client.deployment import Deployment
from rpcloader.trainer.client.pool import WorkerPool
from rpcloader.trainer.io.loop import IOLoop

# After a longer pause than this, the seconds of a cold start hardly count.
_KEEP_S = 60.0
_CHECKS_PER_KEEP = 12
# Training and validation may need different imports. Each template takes memory on every node.
_MAX_IDLE = 3


@dataclass(eq=False)
class Imports:
    """The steps before a pickled dataset's own. Each version is forked from their template."""

    build_steps: BuildSteps
    # The modules that the last step imports.
    names: tuple[str, ...]
    deployment: Deployment | None = None
    is_kept: bool = False

    def is_current(self, options: PoolOptions) -> bool:
        steps_so_far = self.build_steps
        # `setup` has run with the globals as they were, so it must run again if they change.
        check = steps_so_far.is_current if options.setup else steps_so_far.has_current_code
        return check(options)

    def can_replace(self, fresh: "Imports") -> bool:
        """Whether the two differ in nothing but the values of globals, which are sent again."""
        ours, theirs = self.build_steps, fresh.build_steps
        return (
            (self.names, ours.modules, ours.words) == (fresh.names, theirs.modules, theirs.words)
            # A global that only an earlier loader used must not be sent, or refused, for this one.
            and ours.sent.fingerprints.keys() == theirs.sent.fingerprints.keys()
        )

    def close(self) -> None:
        """Called as a loader closes. A template that is kept ends later, by its timer."""
        if self.deployment and not self.is_kept:
            self.deployment.close()


class _Kept:
    """Holds a pool's connections, and one template if there is one, until both have been idle."""

    def __init__(self, pool: WorkerPool, imports: Imports | None, io_loop: IOLoop) -> None:
        self.imports, self._io_loop = imports, weakref.ref(io_loop)
        # The deployments of the loaders that start from here.
        self.users: list[weakref.ref[Deployment]] = []
        self.used_at = time.monotonic()
        connections = self._connections = pool.connections
        self._release: weakref.finalize[..., Any]
        if imports and imports.deployment:
            self._release, imports.is_kept = imports.deployment.close, True
        else:
            self._release = weakref.finalize(self, connections.release, connections.acquire())
        self._keepers = connections.keepers
        self._keepers.add(id(self))
        connections.dependents.add(self)

    @property
    def is_open(self) -> bool:
        running = self._connections.running_loop()
        return self._release.alive and running is not None and running is self._io_loop()

    @property
    def is_idle(self) -> bool:
        return not any(map(_is_usable, self.users))

    def close(self) -> None:
        # The imports refer to the I/O thread, which once stopped never forgets its last datasets.
        imports, self.imports = self.imports, None
        if imports and self._release.alive:
            imports.is_kept = False
        self._keepers.discard(id(self))
        self._release()


def _is_usable(reference: "weakref.ref[Deployment]") -> bool:
    deployment = reference()
    return deployment is not None and deployment.usable


# Only through this does a pool hold what is kept, so a user's own pool ends when it is dropped.
_kept: weakref.WeakKeyDictionary[WorkerPool, list[_Kept]] = weakref.WeakKeyDictionary()


def find(pool: WorkerPool, fresh: Imports) -> Imports | None:
    """Returns kept imports from which a loader can start in place of `fresh`."""
    for kept in _kept.get(pool, ()):
        imports = kept.imports
        if (
            kept.is_open
            and imports
            and imports.deployment
            and not imports.deployment.has_failed
            and imports.can_replace(fresh)
            and imports.is_current(pool.connections.options)
        ):
            return imports
    return None


def keep(pool: WorkerPool, imports: Imports | None, user: Deployment) -> None:
    """Call this once `user` has delivered, so that nothing is kept that has never worked."""
    connections = pool.connections
    io_loop = connections.running_loop()
    # A pool's `setup` may prepare files, and so runs for each new loader.
    if io_loop is None or not user.usable or connections.options.setup:
        return
    if not (imports and imports.deployment and imports.deployment.usable):
        imports = None
    others = [kept for kept in _kept.get(pool, ()) if kept.is_open]
    kept = next((kept for kept in others if kept.imports is imports), None)
    if kept is None:
        kept = _Kept(pool, imports, io_loop)
        _kept[pool] = [*others, kept]
        # The timer alone keeps a pool alive that was only implied by a loader's `workers`.
        find_pool = weakref.ref(pool) if connections.explicit else lambda: pool
        _check_later(find_pool, weakref.ref(kept), io_loop)
    kept.users = [*{*filter(_is_usable, kept.users), weakref.ref(user)}]
    kept.used_at = time.monotonic()
    idle = sorted((each for each in others if each.is_idle), key=lambda each: -each.used_at)
    for each in idle[_MAX_IDLE:]:
        each.close()


def release_all() -> None:
    """Ends at once all that this process keeps. A loader that is open keeps its own dataset."""
    for each in list(_kept.values()):
        for kept in each:
            kept.close()


def _check_later(
    find_pool: Callable[[], WorkerPool | None], find_kept: "weakref.ref[_Kept]", io_loop: IOLoop
) -> None:
    io_loop.call_later(_KEEP_S / _CHECKS_PER_KEEP, partial(_check, find_pool, find_kept, io_loop))


def _check(
    find_pool: Callable[[], WorkerPool | None], find_kept: "weakref.ref[_Kept]", io_loop: IOLoop
) -> None:
    """Runs on the I/O thread."""
    kept, now = find_kept(), time.monotonic()
    if kept is None or not kept.is_open:
        return
    if not kept.is_idle:
        kept.used_at = now
    if now < kept.used_at + _KEEP_S:
        _check_later(find_pool, find_kept, io_loop)
    else:
        kept.close()
