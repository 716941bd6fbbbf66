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

import rpcloader
from rpcloader.node import system
from rpcloader.node.dataport import DataPort
from rpcloader.node.gate import Gate, silent_for_s
from rpcloader.node.processes import Family
from rpcloader.node.session import Policy, Session
from rpcloader.node.slots import Slots
from rpcloader.node.work import Resources, Work
from rpcloader.wire import greeting, machine, messages
from rpcloader.wire.greeting import PROTOCOL_VERSION, PYTHON_VERSION
from rpcloader.wire.keys import Key
from rpcloader.wire.messages import ProtocolError
from rpcloader.wire.reactor import Reactor

logger = logging.getLogger(__name__)

_TICK_S = 0.5
_MAX_NAP_S = 0.004
# Inside the shortest wait between TERM and KILL that schedulers commonly allow.
_DRAIN_S = 4.0
# ZeroMQ says that someone left, not who, and forgets the peer a moment later.
_ROLL_CALLS_AFTER_S = (0.005, 0.1, 1.0)
_CHILDREN_EXIT_WAIT_S = 1.0


@dataclass(frozen=True)
class Options:
    workers: int
    max_buffer_bytes: int
    max_message_bytes: int
    idle_exit_s: float | None = None
    # The trainer that started this node as its local one.
    owner_pid: int | None = None


class Supervisor:
    def __init__(
        self, options: Options, key: Key, control: socket.socket, data: socket.socket
    ) -> None:
        self.reactor = Reactor()
        # Called when the node stops taking work, and with each fresh status.
        self.on_drain: Callable[[], None] = system.do_nothing
        self.on_status: Callable[[messages.Status], None] | None = None
        self._options = options
        self._policy = Policy(
            options.workers, options.max_message_bytes, grows=options.owner_pid is not None
        )
        self._sessions: dict[bytes, Session] = {}
        self._peers: dict[Session, bytes] = {}
        self._descriptors: dict[Session, int] = {}
        self._with_mail: list[Session] = []
        self._started_at = self._last_trainer_at = time.monotonic()
        self._stop_at: float | None = None
        self._signals = system.SignalPipe()
        self.reactor.watch(self._signals, self._read_signals)
        system.survive_job_signals()
        slots = Slots(options.workers, options.max_buffer_bytes)
        self._node = Resources(self.reactor, Family(self.reactor), slots)
        self._data_port = DataPort(self.reactor, data, self._admit_data)
        self._gate = Gate(self.reactor, control, key, self._on_frame, self._schedule_roll_calls)

    def run(self) -> None:
        try:
            self._tick()
            while not self._is_done():
                self._turn()
        finally:
            self._shut_down()

    def _turn(self) -> None:
        slots, now = self._node.slots, time.monotonic()
        while work := slots.start_next(now):
            assert isinstance(work, Work)
            work.job.start(work)
        waiting = slots.next_in_sole_queue()
        supplied_s = waiting.job.form_convoys() if isinstance(waiting, Work) else 0.0
        self._node.spare_regions.trim(slots.budget_bytes - slots.held_bytes, now)
        self._send_mail()
        if supplied_s:
            # Let results gather, rather than wake for each one and send it on alone.
            time.sleep(min(_MAX_NAP_S, supplied_s * 0.75))
        if self._gate.has_input():
            self._gate.read()
            self.reactor.run_once(deadline=now)
        else:
            self.reactor.run_once(slots.next_deadline(now))

    def _is_done(self) -> bool:
        if self._stop_at is None:
            return False
        return time.monotonic() >= self._stop_at or all(s.is_idle for s in self._peers)

    def _send_mail(self) -> None:
        while self._with_mail:
            session = self._with_mail.pop()
            mail, session.outbox = session.outbox, []
            peer = self._peers.get(session)
            if peer and not all(self._gate.send(peer, f) for f in messages.encode_frames(mail)):
                self._end(session, "its connection closed")

    def _on_frame(self, peer: bytes, frame: bytes) -> None:
        session = self._sessions.get(peer)
        try:
            if session is None:
                if greeting.is_greeting(frame):
                    self._greet(peer, frame)
                return  # Or it is from a session that has ended, and that knows or will know.
            for message in messages.decode_for_node(frame):
                if isinstance(message, messages.AskStatus):
                    session.send(self.status())
                elif session in self._peers:
                    session.handle(message)
        except (ProtocolError, OSError, *messages.MALFORMED) as error:
            logger.warning("dropping %r: %s", session.name if session else "a peer", error)
            if session:
                self._end(session, str(error))

    def _greet(self, peer: bytes, frame: bytes) -> None:
        welcome = greeting.Welcome(
            PROTOCOL_VERSION,
            PYTHON_VERSION,
            rpcloader.__version__,
            sys.executable,
            self._options.workers,
            self._data_port.port,
            self._options.max_message_bytes,
        )
        theirs = greeting.read_versions(frame)
        if theirs.protocol == PROTOCOL_VERSION:
            hello = greeting.read_hello(frame)
            if hello.role == "observer" or theirs.python == PYTHON_VERSION:
                session = self._open_session(peer, hello)
                welcome.trainer_token = session.trainer_token
                welcome.node_token = session.node_token
        self._gate.send(peer, greeting.encode_greeting(welcome))

    def _open_session(self, peer: bytes, hello: greeting.Hello) -> Session:
        session = Session(self._node, self._policy, hello, self._with_mail.append, self._end)
        self._sessions[peer], self._peers[session] = session, peer
        self._descriptors[session] = self._gate.sender_descriptor()
        if session.is_trainer:
            logger.info("trainer %r connected", session.name)
        if self._stop_at is not None:
            self.reactor.after(0, session.drain)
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
            self._last_trainer_at = time.monotonic()
        self._gate.send(peer, messages.encode_frames([messages.Goodbye(reason)])[0])
        session.close()

    def _schedule_roll_calls(self) -> None:
        for delay_s in _ROLL_CALLS_AFTER_S:
            self.reactor.after(delay_s, self._roll_call)

    def _roll_call(self) -> None:
        nothing = messages.encode_frames([])[0]
        for session, peer in list(self._peers.items()):
            if not self._gate.send(peer, nothing):
                self._end(session, "its connection closed")

    def _tick(self) -> None:
        now, options = time.monotonic(), self._options
        self._node.tally.note_time(now)
        for session in list(self._peers):
            session.tidy(now)
            if session.is_trainer:
                self._last_trainer_at = now
            # A tick early, so that its share is free by the time its timeout has passed.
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
        self.reactor.after(_TICK_S, self._tick)

    def _read_signals(self) -> None:
        for number in self._signals.read():
            if number == signal.SIGCHLD:
                self._node.family.reap()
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
        samples_per_s, bytes_per_s = node.tally.rates(now)
        return messages.Status(
            hostname=socket.gethostname(),
            libraries=node.family.libraries,
            uptime_s=now - self._started_at,
            draining=self._stop_at is not None,
            workers=node.slots.slots,
            busy_workers=node.slots.running,
            processes=len(node.family.members),
            load_average=os.getloadavg()[0],
            memory_used_bytes=machine.memory_used(),
            memory_limit_bytes=machine.memory_limit(),
            buffer_bytes=node.slots.held_bytes + node.spare_regions.bytes,
            max_buffer_bytes=node.slots.budget_bytes,
            batches=node.tally.batches,
            samples=node.tally.samples,
            sent_bytes=node.tally.sent_bytes,
            crashes=node.tally.crashes,
            busy_s=node.tally.busy_s,
            samples_per_s=samples_per_s,
            bytes_per_s=bytes_per_s,
            trainers=[
                messages.TrainerStatus(s.name, len(s.jobs), s.share.running, s.samples)
                for s in self._peers
                if s.is_trainer
            ],
        )

    def _shut_down(self) -> None:
        self._send_mail()
        for session in list(self._peers):
            self._end(session, "the launcher is stopping")
        self._node.family.kill_all()
        self._data_port.close()
        self._gate.close()
        system.wait_for_children(self._signals, _CHILDREN_EXIT_WAIT_S)
        self.reactor.close()
