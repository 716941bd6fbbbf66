"""A node's main loop. It owns the sockets, and never unpickles, runs user code or imports torch."""

import hmac
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rpcloader.errors import RpcLoaderError
from rpcloader.net import handshake, messages
from rpcloader.net.handshake import PROTOCOL_VERSION, PYTHON_VERSION
from rpcloader.net.keys import Key
from rpcloader.net.messages import ProtocolError
from rpcloader.node.shared import posix
from rpcloader.node.supervisor.cache_keeper import CacheKeeper
from rpcloader.node.supervisor.children import ChildProcesses
from rpcloader.node.supervisor.control_port import ControlPort, silent_for_s
from rpcloader.node.supervisor.data_port import DataPort
from rpcloader.node.supervisor.replica import Resources
from rpcloader.node.supervisor.scheduling.fair_share import FairShare
from rpcloader.node.supervisor.scheduling.records import NodeAttempt
from rpcloader.node.supervisor.session import Session, SessionLimits
from rpcloader.system import limits
from rpcloader.system.event_loop import EventLoop
from rpcloader.version import __version__

logger = logging.getLogger(__name__)

_TICK_S = 0.5
_MAX_COALESCE_S = 0.004
# Draining must end within the shortest wait that schedulers commonly allow between TERM and KILL.
_DRAIN_S = 4.0
# ZeroMQ reports a disconnect without naming the peer, and sends to that peer fail only a moment
# later. So every session is tried at these delays after a disconnect.
_LIVENESS_CHECKS_AFTER_S = (0.005, 0.1, 1.0)
_CHILDREN_EXIT_WAIT_S = 1.0


@dataclass(frozen=True)
class NodeOptions:
    workers: int
    max_buffer_bytes: int
    max_message_bytes: int
    idle_exit_s: float | None = None
    # The process that started this launcher for its own use. The launcher ends with it.
    owner_pid: int | None = None
    # Whether the node may run more than `workers` workers while they mostly wait for storage.
    adapts: bool = False
    cache_bytes: int = 0
    cache_folder: Path | None = None


class Supervisor:
    """Admits trainers, gives each a Session, and starts whatever FairShare lets run.

    It runs until a signal or the idle limit stops it. It then drains: running attempts finish, and
    waiting ones are handed back.
    """

    def __init__(
        self, options: NodeOptions, key: Key, control: socket.socket, data: socket.socket
    ) -> None:
        self.event_loop = EventLoop()
        # These are called when the node stops taking work, and with each fresh status.
        self.on_drain: Callable[[], None] = posix.do_nothing
        self.on_status: Callable[[messages.Status], None] | None = None
        self._options = options
        self._limits = SessionLimits(
            options.workers, options.max_message_bytes, grows=options.owner_pid is not None
        )
        self._sessions: dict[bytes, Session] = {}
        self._peers: dict[Session, bytes] = {}
        self._descriptors: dict[Session, int] = {}
        self._to_flush: list[Session] = []
        self._started_at = self._last_trainer_at = time.monotonic()
        self._stop_at: float | None = None
        self._signals = posix.SignalPipe()
        self.event_loop.watch(self._signals, self._read_signals)
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        posix.survive_job_signals()
        fair_share = FairShare(options.workers, options.max_buffer_bytes)
        self._cache = CacheKeeper(options.cache_bytes, options.cache_folder)
        children = ChildProcesses(self.event_loop, self._on_fault, self._cache.descriptors)
        self._node = Resources(self.event_loop, children, fair_share, adapts=options.adapts)
        if under_nohup:
            # We ignore SIGHUP only now, so that the fork server doesn't inherit that setting.
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
        self._data_port = DataPort(self.event_loop, data, self._admit_data)
        self._control_port = ControlPort(
            self.event_loop, control, key, self._on_frame, self._schedule_liveness_checks
        )

    def run(self) -> None:
        try:
            self._tick()
            while not self._is_done():
                self._turn()
        finally:
            self._shut_down()

    def _turn(self) -> None:
        fair_share, replicas, now = self._node.fair_share, self._node.replicas, time.monotonic()
        while attempt := fair_share.start_next(now):
            assert isinstance(attempt, NodeAttempt)
            replicas[attempt.queue].start(attempt)
        waiting = fair_share.next_in_sole_queue()
        supplied_s = replicas[waiting.queue].fill_pipelines(now) if waiting else 0.0
        self._node.spare_regions.trim(fair_share.budget_bytes - fair_share.held_bytes, now)
        self._flush_sessions()
        if supplied_s:
            # The workers have work queued, so we let results gather and send them on together.
            time.sleep(min(_MAX_COALESCE_S, supplied_s * 0.75))
        if self._control_port.has_input():
            self._control_port.read()
            self.event_loop.run_once(deadline=now)
        else:
            self.event_loop.run_once(fair_share.next_deadline(now))

    def _is_done(self) -> bool:
        if self._stop_at is None:
            return False
        return time.monotonic() >= self._stop_at or all(s.is_idle for s in self._peers)

    def _flush_sessions(self) -> None:
        while self._to_flush:
            session = self._to_flush.pop()
            outgoing, session.outbox = session.outbox, []
            peer = self._peers.get(session)
            if peer and not all(
                self._control_port.send(peer, f) for f in messages.encode_frames(outgoing)
            ):
                self._end(session, "its connection closed")

    def _on_frame(self, peer: bytes, frame: bytes) -> None:
        session = self._sessions.get(peer)
        try:
            if session is None:
                if handshake.is_greeting(frame):
                    self._greet(peer, frame)
                return  # Any other frame is from an ended session, whose trainer gets a Goodbye.
            for message in messages.decode_for_node(frame):
                if isinstance(message, messages.AskStatus):
                    session.send(self.status())
                elif session in self._peers:
                    session.handle(message)
        except (ProtocolError, RpcLoaderError, OSError, MemoryError, *messages.MALFORMED) as error:
            logger.warning("dropping %r: %s", session.name if session else "a peer", error)
            if session:
                self._end(session, str(error))
        except Exception as error:
            self._on_fault(session.number if session else 0, error)

    def _on_fault(self, number: int, error: Exception) -> None:
        """Ends the one session whose message could not be handled. Its trainer reconnects."""
        logger.error("can't handle a message; please report this", exc_info=error)
        for session in [each for each in self._peers if each.number == number]:
            self._end(session, f"the launcher could not handle a message ({error!r})")

    def _greet(self, peer: bytes, frame: bytes) -> None:
        welcome = handshake.Welcome(
            PROTOCOL_VERSION,
            PYTHON_VERSION,
            __version__,
            sys.executable,
            self._options.workers,
            self._data_port.port,
            # An upload is received into an anonymous file, so a trainer must send no larger one.
            min(self._options.max_message_bytes, posix.max_file_bytes()),
        )
        theirs = handshake.read_versions(frame)
        if theirs.protocol == PROTOCOL_VERSION:
            hello = handshake.read_hello(frame)
            if hello.role == "observer" or theirs.python == PYTHON_VERSION:
                session = self._open_session(peer, hello)
                welcome.trainer_token = session.trainer_token
                welcome.node_token = session.node_token
                welcome.data_keys = session.data_keys
        self._control_port.send(peer, handshake.encode_greeting(welcome))

    def _open_session(self, peer: bytes, hello: handshake.Hello) -> Session:
        session = Session(self._node, self._limits, hello, self._to_flush.append, self._end)
        self._sessions[peer], self._peers[session] = session, peer
        self._descriptors[session] = self._control_port.authenticate_sender()
        if session.is_trainer:
            logger.info("trainer %r connected", session.name)
            self._cache.connected(session.number)
        if self._stop_at is not None:
            self.event_loop.after(0, session.drain)
        return session

    def _admit_data(self, token: bytes, connection: socket.socket) -> bool:
        for session in self._peers:
            if hmac.compare_digest(token, session.trainer_token):
                try:
                    return session.attach_data(connection)
                except OSError as error:
                    logger.info("a data connection closed while being set up: %s", error)
        return False

    def _end(self, session: Session, reason: str) -> None:
        peer = self._peers.pop(session, None)
        if peer is None:
            return
        del self._sessions[peer], self._descriptors[session]
        if session.is_trainer:
            logger.info("trainer %r is gone: %s", session.name, reason)
            self._cache.disconnected(session.number)
            self._last_trainer_at = time.monotonic()
        self._control_port.send(peer, messages.encode_frames([messages.Goodbye(reason)])[0])
        session.close()

    def _schedule_liveness_checks(self) -> None:
        for delay_s in _LIVENESS_CHECKS_AFTER_S:
            self.event_loop.after(delay_s, self._check_liveness)

    def _check_liveness(self) -> None:
        nothing = messages.encode_frames([])[0]
        for session, peer in list(self._peers.items()):
            if not self._control_port.send(peer, nothing):
                self._end(session, "its connection closed")

    def _tick(self) -> None:
        now, options = time.monotonic(), self._options
        self._node.tick(now)
        self._control_port.drop_slow_handshakes(now)
        for session in list(self._peers):
            session.tidy(now)
            if session.is_trainer:
                self._last_trainer_at = now
            # A silent session ends a tick early, so that its workers are free when its time is up.
            limit_s = max(session.timeout_s - _TICK_S, session.timeout_s / 2)
            if limit_s and silent_for_s(self._descriptors[session]) > limit_s:
                self._end(session, "it stopped sending heartbeats")
        if options.owner_pid is not None and os.getppid() != options.owner_pid:
            self._stop("its trainer has ended", within_s=0)
        idle_s = now - self._last_trainer_at
        if options.idle_exit_s is not None and idle_s > options.idle_exit_s:
            self._stop(f"no trainer for {options.idle_exit_s:g} s", within_s=0)
        if self.on_status:
            self.on_status(self.status())
        self.event_loop.after(_TICK_S, self._tick)

    def _read_signals(self) -> None:
        for number in self._signals.read():
            if number == signal.SIGCHLD:
                self._node.children.reap()
            elif number in (signal.SIGTERM, signal.SIGHUP):
                self._stop(signal.Signals(number).name, within_s=_DRAIN_S)
            elif number == signal.SIGINT:
                self._stop("SIGINT", within_s=0)

    def _stop(self, reason: str, within_s: float) -> None:
        deadline = time.monotonic() + within_s
        if self._stop_at is None:
            logger.info("stopping: %s", reason)
            self.on_drain()
            for session in list(self._peers):
                session.drain()
        self._stop_at = min(deadline, self._stop_at or deadline)

    def status(self) -> messages.Status:
        node, now = self._node, time.monotonic()
        samples_per_s, bytes_per_s = node.counters.rates(now)
        return messages.Status(
            hostname=socket.gethostname(),
            libraries=node.children.libraries,
            uptime_s=now - self._started_at,
            draining=self._stop_at is not None,
            workers=node.fair_share.slots,
            busy_workers=node.fair_share.running,
            processes=len(node.children.members),
            load_average=os.getloadavg()[0],
            memory_used_bytes=limits.memory_used(),
            memory_limit_bytes=limits.memory_limit(),
            buffer_bytes=node.fair_share.held_bytes + node.spare_regions.bytes,
            max_buffer_bytes=node.fair_share.budget_bytes,
            batches=node.counters.batches,
            samples=node.counters.samples,
            sent_bytes=node.counters.sent_bytes,
            crashes=node.counters.crashes,
            busy_s=node.counters.busy_s,
            samples_per_s=samples_per_s,
            bytes_per_s=bytes_per_s,
            trainers=[
                messages.TrainerStatus(s.name, len(s.replicas), s.usage.running, s.samples)
                for s in self._peers
                if s.is_trainer
            ],
            cache=self._cache.status(),
        )

    def _shut_down(self) -> None:
        self._flush_sessions()
        for session in list(self._peers):
            self._end(session, "the launcher is stopping")
        self._node.children.kill_all()
        self._cache.stop()
        self._data_port.close()
        self._control_port.close()
        posix.wait_for_children(self._signals, _CHILDREN_EXIT_WAIT_S)
        self.event_loop.close()
