"""A pool's I/O thread: sole owner of its sockets and its scheduler.

Other threads reach it only through `post`. It holds no reference to a public object, so those
can be collected, and it never unpickles.
"""

import contextlib
import logging
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import zmq

from rpcloader.errors import RpcLoaderError
from rpcloader.trainer.copies import Services
from rpcloader.trainer.dial import Connection, Dialer
from rpcloader.trainer.dispatch import Dispatcher
from rpcloader.trainer.link import Link
from rpcloader.trainer.local import LocalNode
from rpcloader.trainer.membership import Member, Membership
from rpcloader.trainer.notices import Notices
from rpcloader.trainer.options import PoolOptions
from rpcloader.trainer.roster import Roster
from rpcloader.trainer.scheduler import Scheduler
from rpcloader.trainer.work import Loss
from rpcloader.wire import machine, messages, sockets
from rpcloader.wire.addresses import WorkerList
from rpcloader.wire.keys import load_key
from rpcloader.wire.messages import ProtocolError
from rpcloader.wire.reactor import Reactor

logger = logging.getLogger(__name__)

_TICK_S = 1.0
_DOZE_S = 0.004
_MAX_GATHERED = 16
_THREADS_EXIT_WAIT_S = 0.3
_CLOSE_WAIT_S = 1.5


class Engine:
    def __init__(self, workers: WorkerList, options: PoolOptions) -> None:
        key = load_key(options.key_file)
        machine.allow_many_descriptors()
        self.pid = os.getpid()
        self.options = options
        self.notices = Notices()
        self.scheduler = Scheduler(options.max_buffer_bytes)
        # Whether anything has run yet. From then on, a node that refuses us is only left out.
        self.started = False
        self.failure: Exception | None = None
        # Called when nodes or jobs change, to wake whoever waits.
        self.listeners: set[Callable[[], None]] = set()
        self.stopping = threading.Event()
        self.local = LocalNode(workers.local.workers, options) if workers.local else None
        self._reactor = Reactor()
        self._context = sockets.new_context()
        self._commands: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._asleep = self._dozing = False
        self._bell, self._bell_push = socket.socketpair()
        self._bell_push.setblocking(False)
        self._links: set[Link] = set()
        self._with_mail: list[Link] = []
        self.dispatcher = Dispatcher(self.scheduler)
        self.roster = Roster(Services(self._reactor, self.scheduler, self.notices, self._changed))
        self.membership = Membership(
            workers,
            self.local,
            Dialer(self._context, key, options, self.stopping),
            self.stopping,
            self.post,
            self._connected,
            self._changed,
            self.notices.warn,
        )
        self._thread = threading.Thread(target=self._run, name="rpcloader-io", daemon=True)
        self._thread.start()

    def post(self, function: Callable[..., object], *args: Any) -> None:
        """Runs `function` on the I/O thread. Takes no lock, so finalizers may call it."""
        self._commands.append((function, args))
        self.wake()

    def post_soon(self, function: Callable[..., object], argument: object, can_wait: bool) -> None:
        """Like `post`, but a thread that was just active is left to finish its short doze.

        What `can_wait` is left until some more has gathered, or until the next tick.
        """
        self._commands.append((function, (argument,)))
        if not self._dozing and not (can_wait and len(self._commands) < _MAX_GATHERED):
            self.wake()

    def wake(self) -> None:
        if self._asleep and self._commands and self.pid == os.getpid():
            self._asleep = False
            # It fails if the bell is already ringing, or has been closed with the engine.
            with contextlib.suppress(OSError):
                self._bell_push.send(b"\0")

    def close(self) -> None:
        if self.pid != os.getpid() or self.stopping.is_set():
            return
        self.stopping.set()
        self.post(self._changed)
        # The collector may run a finalizer on one of our own threads.
        if not threading.current_thread().name.startswith("rpcloader-"):
            self._thread.join(_CLOSE_WAIT_S)

    def _run(self) -> None:
        try:
            self._reactor.watch(self._bell, partial(self._bell.recv, 4096))
            self.membership.start()
            self._tick()
            while not self.stopping.is_set():
                self._turn()
        except Exception as error:
            logger.exception("the I/O thread failed")
            self.failure = error
        finally:
            self.stopping.set()
            self._changed()
            self._shut_down()

    def _turn(self) -> None:
        self._dozing = bool(self._commands)
        self._run_commands()
        now = time.monotonic()
        busy = self.dispatcher.act(now)
        while self._with_mail:
            link = self._with_mail.pop()
            if link.open:
                try:
                    link.flush()
                except zmq.Again:
                    self._control_closed(link)
                    busy = True
                else:
                    busy |= self._read(link)
        self._asleep = True
        deadline = now + _DOZE_S if self._dozing else self.scheduler.deadline
        self._reactor.run_once(0.0 if busy or self._commands else deadline)
        self._asleep = False

    def _run_commands(self) -> None:
        commands = self._commands
        while commands:
            function, args = commands.popleft()
            function(*args)

    def _tick(self) -> None:
        if not self.scheduler.flows:
            self.dispatcher.recycler.clear()
        self._reactor.after(_TICK_S, self._tick)

    def _changed(self) -> None:
        for listener in list(self.listeners):
            listener()

    def _connected(self, member: Member, connection: Connection) -> None:
        logger.info("connected to %s", member.name)
        if connection.data_problem:
            self.notices.warn(
                f"can't reach {member.name} on its {connection.data_problem}. Batches take the "
                "encrypted control connection, which is slower. Open that port (--data-port fixes "
                "its number), or pass WorkerPool(encrypt=True) to choose this.",
                topic="data port",
            )
        link = Link(member, connection, self.options, self.post, self._with_mail.append, self._lose)
        self._links.add(link)
        self._reactor.watch(connection.control, partial(self._read, link))
        self._reactor.watch(connection.monitor, partial(self._check_monitor, link))
        self.roster.link_up(link)
        self._read(link)
        self._check_monitor(link)

    def _check_monitor(self, link: Link) -> None:
        if link.open and sockets.has_input(link.connection.monitor):
            self._control_closed(link)

    def _control_closed(self, link: Link) -> None:
        self._read(link)
        self._lose(link, "its connection closed or went silent")

    def _read(self, link: Link) -> bool:
        """True if there was anything to read."""
        self._asleep = heard = False
        try:
            for message in link.receive():
                heard = True
                self._handle(link, message)
        except (ProtocolError, *messages.MALFORMED) as error:
            self._lose(link, f"it broke the protocol: {error}")
            return True
        return heard

    def _handle(self, link: Link, message: messages.ToTrainer) -> None:
        match message:
            case messages.Ready() | messages.Crashed() | messages.Returned():
                self.dispatcher.handle(link, message)
            case messages.Opened() | messages.OpenFailed() | messages.JobLost():
                self.roster.handle(link, message)
            case messages.Warned():
                self.notices.relay(message)
            case messages.Draining():
                link.draining, link.member.state = True, "it is shutting down"
                self.roster.link_down(link, link.member.state)
            case messages.Goodbye():
                self._lose(link, f"it ended the session ({message.reason})")

    def _lose(self, link: Link, reason: str) -> None:
        if not link.open or self.stopping.is_set():
            return
        level = logging.INFO if link.draining else logging.WARNING
        logger.log(level, "lost %s: %s", link.name, reason)
        self._close_link(link)
        self.roster.link_down(link, reason)
        self.scheduler.node_lost(link, Loss(link.name, reason))
        self.membership.lost(link.member, reason)
        self._changed()

    def _close_link(self, link: Link) -> None:
        self._links.remove(link)
        self._reactor.watch(link.connection.control, None)
        self._reactor.watch(link.connection.monitor, None)
        link.close()

    def _shut_down(self) -> None:
        for link in list(self._links):
            self._close_link(link)
        if self.local:
            self.local.stop()
        self.membership.join_threads(_THREADS_EXIT_WAIT_S)
        while self._commands:
            for argument in self._commands.popleft()[1]:
                if isinstance(argument, Connection):
                    argument.close()
        for flow in list(self.scheduler.flows):
            self.scheduler.close(flow)
        self.dispatcher.recycler.limit(0)
        self._reactor.close()
        self._bell.close()
        self._bell_push.close()
        self._context.term()

    def check_alive(self) -> None:
        if self.pid != os.getpid():
            raise RpcLoaderError(
                "this iterator belongs to the process that forked this one; start a new one here"
            )
        if self.failure:
            raise RpcLoaderError(
                f"the pool's I/O thread failed with {self.failure!r}; please report this"
            ) from self.failure
        if self.stopping.is_set():
            raise RpcLoaderError("the pool has been closed")
