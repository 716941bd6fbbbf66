"""A pool's I/O thread, started on first use in each process and stopped when nothing needs it."""

import os
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from rpcloader.errors import RpcLoaderError
from rpcloader.net.addresses import Local, WorkerList
from rpcloader.net.pool_options import PoolOptions
from rpcloader.trainer.client.inline_loop import InlineLoop
from rpcloader.trainer.client.supplied import PoolView
from rpcloader.trainer.io.interface import Loop as Loop
from rpcloader.trainer.io.loop import IOLoop, Supply

_all: "weakref.WeakSet[PoolConnections]" = weakref.WeakSet()


class Closable(Protocol):
    def close(self) -> object: ...


class CloseGroup:
    """Objects that are closed together. The group keeps none of them alive.

    It takes no lock, so a signal handler may close it. A member that is added after `close()` was
    being opened at that moment, and is closed at once.
    """

    def __init__(self) -> None:
        self._members: set[weakref.ref[Closable]] = set()
        self.is_closed = False

    def add(self, member: Closable) -> None:
        self._members.add(weakref.ref(member, self._members.discard))
        if self.is_closed:
            member.close()

    def close(self) -> None:
        self.is_closed = True
        for reference in self._members.copy():
            if (member := reference()) is not None:
                member.close()


class PoolConnections:
    """A pool's nodes and options, and a count of the deployments that use its I/O thread."""

    def __init__(self, workers: WorkerList | None, options: PoolOptions, explicit: bool) -> None:
        # None means that the user named no nodes, so each loader takes a share of a local one.
        self.workers = workers
        self.options = options
        self.closed = False
        # Iterators and warm starts hold memory that the I/O thread does not free as it stops.
        self.dependents = CloseGroup()
        # Whether anything has run yet. From then on, a node that refuses us is only left out.
        self.has_run = False
        # The user's own pool stays connected until it is closed. An implied one counts its users.
        self.explicit = explicit
        # A token for each user that only keeps the connections for later. See warm_start.py.
        self.keepers: set[int] = set()
        self._io_loop: Loop | None = None
        self._users = 0
        self._inherited = _inherited_by_local_node()
        self._lock = threading.RLock()
        _all.add(self)

    def running_loop(self) -> IOLoop | None:
        """Returns this process's I/O thread, if one is running."""
        io_loop = self._io_loop
        return io_loop if isinstance(io_loop, IOLoop) and _is_running(io_loop) else None

    def acquire(self) -> Loop:
        with self._lock:
            if self.closed:
                raise RpcLoaderError("the pool has been closed; make a new WorkerPool")
            if self._is_only_kept() and (kept := self.running_loop()) and self._is_outdated(kept):
                kept.close()
            io_loop = self._io_loop
            if io_loop is None or not _is_running(io_loop):
                self._inherited = _inherited_by_local_node()
                io_loop = self._io_loop = self._new_io_loop()
                self._users, self.keepers, self.has_run = 0, set(), False
                # This stops the thread once the pool and its users are collected, or at exit.
                weakref.finalize(self, _close_if_alive, weakref.ref(io_loop))
            self._users += 1
            return io_loop

    def _is_only_kept(self) -> bool:
        return not self.explicit and self._users <= len(self.keepers)

    def _is_outdated(self, io_loop: IOLoop) -> bool:
        """Whether connecting anew would give the next user something else, such as a new key."""
        nodes = io_loop.status.nodes
        if any(node.refusal for node in nodes) or not any(node.connected for node in nodes):
            return True
        return io_loop.local is not None and self._inherited != _inherited_by_local_node()

    def _new_io_loop(self) -> Loop:
        if self.workers and self.workers.inline:
            return InlineLoop(self.options)
        return IOLoop(self._nodes(), self.options)

    def _supplied_loop(self, new_supply: Callable[[PoolView], Supply]) -> Loop:
        """Starts an I/O thread whose nodes come from a supply, which stops with that thread.

        The local node then only stands in for the others, and so yields its CPUs to the trainer.
        """
        io_loop = IOLoop(self._nodes(), self.options, local_yields=True)
        try:
            io_loop.supply = supply = new_supply(PoolView(io_loop))
            supply.start()
        except BaseException:
            io_loop.close()
            raise
        return io_loop

    def _nodes(self) -> WorkerList:
        nodes = self.workers or WorkerList((), Local(None), ())
        # A node that the parent only keeps for later could end at any time.
        parent = None if self._is_only_kept() else self._io_loop
        if parent and parent.local and parent.local.address and parent.pid == os.getppid():
            # A forked worker uses its parent's local node rather than starting another.
            return replace(nodes, addresses=(*nodes.addresses, parent.local.address), local=None)
        return nodes

    def release(self, io_loop: Loop) -> None:
        with self._lock:
            if io_loop is not self._io_loop:
                return
            self._users -= 1
            if self._users or self.explicit:
                return
            self._io_loop = None
        io_loop.close()

    def close(self) -> None:
        with self._lock:
            self.closed = True
            io_loop, self._io_loop = self._io_loop, None
        self.dependents.close()
        if io_loop:
            io_loop.close()


def _is_running(io_loop: Loop) -> bool:
    return io_loop.pid == os.getpid() and not io_loop.stopping.is_set()


def _inherited_by_local_node() -> object:
    # Not from os.environ, where on a node a copy would count as reading the rank.
    return dict(os.environb), list(sys.path)


def _close_if_alive(reference: "weakref.ref[Loop]") -> None:
    if io_loop := reference():
        io_loop.close()


def _after_fork() -> None:
    for connections in _all:
        connections._lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
