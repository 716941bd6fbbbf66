"""A pool's engine, started on first use in each process, and stopped when nothing needs it."""

import os
import threading
import weakref
from dataclasses import replace

from rpcloader.errors import RpcLoaderError
from rpcloader.trainer.engine import Engine
from rpcloader.trainer.options import PoolOptions
from rpcloader.wire.addresses import Local, WorkerList

_all: "weakref.WeakSet[Connections]" = weakref.WeakSet()


class Connections:
    def __init__(self, workers: WorkerList | None, options: PoolOptions, explicit: bool) -> None:
        # None: the user named no nodes, so each loader takes a share of a local one.
        self.workers = workers
        self.options = options
        self.closed = False
        # The user's own pool stays connected until it is closed. An implied one counts its users.
        self._explicit = explicit
        self._engine: Engine | None = None
        self._users = 0
        self._lock = threading.RLock()
        _all.add(self)

    def acquire(self) -> Engine:
        with self._lock:
            if self.closed:
                raise RpcLoaderError("the pool has been closed; make a new WorkerPool")
            engine = self._engine
            if engine is None or engine.pid != os.getpid() or engine.stopping.is_set():
                engine = self._engine = Engine(self._nodes(), self.options)
                self._users = 0
                # For when the pool and all its users are collected, and for the process's exit.
                weakref.finalize(self, _close_if_alive, weakref.ref(engine))
            self._users += 1
            return engine

    def _nodes(self) -> WorkerList:
        nodes = self.workers or WorkerList((), Local(None), ())
        parent = self._engine
        if parent and parent.local and parent.local.address and parent.pid == os.getppid():
            # A forked worker uses its parent's local node rather than starting another.
            return replace(nodes, addresses=(*nodes.addresses, parent.local.address), local=None)
        return nodes

    def release(self, engine: Engine) -> None:
        with self._lock:
            if engine is not self._engine:
                return
            self._users -= 1
            if self._users or self._explicit:
                return
            self._engine = None
        engine.close()

    def close(self) -> None:
        with self._lock:
            self.closed = True
            engine, self._engine = self._engine, None
        if engine:
            engine.close()


def _close_if_alive(reference: "weakref.ref[Engine]") -> None:
    if engine := reference():
        engine.close()


def _after_fork() -> None:
    for connections in _all:
        connections._lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
