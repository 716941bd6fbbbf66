"""Connects to one node, step by step, so that a failure can say which step it was."""

import errno
import hmac
import logging
import math
import os
import select
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal

import zmq
from zmq.utils.monitor import recv_monitor_message

from rpcloader.errors import AuthenticationError, NodeUnavailableError, VersionMismatchError
from rpcloader.net import handshake, messages, sockets
from rpcloader.net.addresses import Address
from rpcloader.net.encryption import KEY_BYTES
from rpcloader.net.handshake import PROTOCOL_VERSION, PYTHON_VERSION, TOKEN_BYTES, Hello, Welcome
from rpcloader.net.keys import Key
from rpcloader.net.pool_options import PoolOptions
from rpcloader.system.vectored_io import move_all

logger = logging.getLogger(__name__)

_ANSWER_WAIT_S = 5.0
_DATA_PORT_WAIT_S = 2.0
_SLICE_S = 0.05
_ZMTP_SIGNATURE_BYTES = 10
# A node that dies during a handshake looks like one with another key, so we try this many times.
_HANDSHAKES = 3
# libzmq keeps this timeout in a C int.
_MAX_HEARTBEAT_TIMEOUT_MS = (1 << 31) - 1


class Unreachable(NodeUnavailableError):
    """No launcher answers at the address. The message says at which step that showed."""


@dataclass
class Connection:
    """The sockets to a node that has proved the key and speaks our protocol."""

    welcome: Welcome
    control: sockets.Socket
    # The monitor reports when `control` closes.
    monitor: sockets.Socket
    data: socket.socket | None = None
    # The keys that encrypt `data`. They are empty if it is not encrypted.
    data_keys: bytes = b""
    # Why there is no data connection. It is set only if the user should be warned.
    data_problem: str = ""

    def close(self, linger_ms: int = 0) -> None:
        self.control.disable_monitor()
        self.monitor.close(linger=0)
        self.control.close(linger=linger_ms)
        if self.data:
            self.data.close()


class Dialer:
    """Turns an address into a Connection, or raises the reason why there is none.

    Dialling blocks, and gives up within a moment once `stop` is set. `own_node` returns the address
    of the node that the pool has started on this machine, if there is one.
    """

    def __init__(
        self,
        context: sockets.Context,
        key: Key,
        options: PoolOptions,
        stop: threading.Event,
        own_node: Callable[[], Address | None] = lambda: None,
    ) -> None:
        self._context, self._key, self._options, self._stop = context, key, options, stop
        self._own_node = own_node

    def dial(
        self,
        address: Address,
        role: Literal["trainer", "observer"] = "trainer",
        data_port: bool = True,
    ) -> Connection:
        """Raises Unreachable, AuthenticationError or VersionMismatchError."""
        encrypt = self._options.encrypt
        if encrypt is None:
            # Only our own node is surely local. Another loopback address may be a tunnel.
            encrypt = address != self._own_node()
        hello = Hello(
            PROTOCOL_VERSION,
            PYTHON_VERSION,
            role,
            _own_name(),
            int(min(self._options.max_message_bytes, sys.maxsize)),
            0 if math.isinf(self._options.node_timeout) else self._options.node_timeout,
            encrypt,
        )
        for _ in range(_HANDSHAKES):
            target = self._find_launcher(address)
            with ExitStack() as undo:
                greeted = self._greet(target, hello, undo)
                if greeted is None:
                    continue
                control, monitor, reply = greeted
                connection = Connection(_check(reply, address, role), control, monitor)
                if data_port:
                    self._open_data(target, connection, encrypt, undo)
                configure = messages.Configure(connection.data is not None)
                try:
                    control.send(messages.encode_frames([configure])[0], sockets.NOBLOCK)
                except zmq.Again as error:
                    raise Unreachable("it hung up while connecting") from error
                undo.pop_all()
                return connection
        raise AuthenticationError(
            f"{address} holds another key than {self._key.path} (fingerprint "
            f"{self._key.fingerprint}; a launcher shows its own in its first line). Copy that file "
            "to the node and restart the launcher, or point $RPCLOADER_KEY_FILE at the same key."
        )

    def _wait(self, is_ready: Callable[[int], object], limit_s: float) -> bool:
        """Waits in counted slices, so that time spent suspended is not held against a node."""
        for _ in range(int(limit_s / _SLICE_S)):
            if self._stop.is_set():
                raise Unreachable("the pool was closed")
            if is_ready(int(_SLICE_S * 1000)):
                return True
        return False

    def _wait_for(self, connection: socket.socket, event: int, limit_s: float) -> None:
        poller = select.poll()
        poller.register(connection, event)
        if not self._wait(poller.poll, limit_s):
            raise TimeoutError(errno.ETIMEDOUT, f"no answer in {limit_s:g} s")

    def _connect(self, connection: socket.socket, target: Address, limit_s: float) -> None:
        connection.setblocking(False)
        code = connection.connect_ex(target)
        if code == errno.EINPROGRESS:
            self._wait_for(connection, select.POLLOUT, limit_s)
            code = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise OSError(code, os.strerror(code).lower())

    def _read(self, connection: socket.socket, size: int) -> bytes:
        def read_some(rest: list[memoryview], _: int) -> int:
            self._wait_for(connection, select.POLLIN, _ANSWER_WAIT_S)
            return connection.recv_into(rest[0])

        received = memoryview(bytearray(size))
        if not move_all([received], read_some):
            raise ConnectionError(errno.ECONNRESET, "it hung up")
        return bytes(received)

    def _find_launcher(self, address: Address) -> Address:
        """Returns the first of the host's IP addresses at which something speaks ZeroMQ's ZMTP."""
        try:
            found: list[Any] = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise Unreachable(
                f"the name {address.host!r} is unknown here ({error}); check its spelling"
            ) from error
        problems = []
        # IPv4 addresses go first, since a launcher listens on those unless told otherwise.
        for _, ip in sorted({(entry[0] != socket.AF_INET, entry[4][0]) for entry in found}):
            try:
                self._expect_zmtp(Address(ip, address.port))
            except Unreachable as problem:
                problems.append(problem)
            else:
                return Address(ip, address.port)
        raise problems[0]

    def _expect_zmtp(self, target: Address) -> None:
        with ExitStack() as stack:
            try:
                probe = stack.enter_context(_tcp_socket(target))
                self._connect(probe, target, _ANSWER_WAIT_S)
            except OSError as error:
                remedy = (
                    "start a launcher there, with --host 0.0.0.0 and this --port"
                    if isinstance(error, ConnectionRefusedError)
                    else "check that the machine is up and that no firewall blocks the port"
                )
                raise Unreachable(f"{error.strerror}; {remedy}") from error
            try:
                signature = self._read(probe, _ZMTP_SIGNATURE_BYTES)
            except OSError as error:
                raise Unreachable(
                    f"the port is open but {error.strerror}; the launcher is frozen, a tunnel "
                    "leads nowhere, or another program has the port",
                ) from error
        if signature[0] != 0xFF or not signature[-1] & 1:
            raise Unreachable("another program has this port; check the launcher's --port")

    def _greet(
        self, target: Address, hello: Hello, undo: ExitStack
    ) -> tuple[sockets.Socket, sockets.Socket, bytes] | None:
        """Returns the socket, its monitor and the reply, or None if the key exchange broke off."""
        dealer = self._dealer(target)
        undo.callback(dealer.close)
        monitor = sockets.monitor_of(
            dealer, zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
        )
        undo.callback(monitor.close, 0)
        undo.callback(dealer.disable_monitor)
        dealer.connect(sockets.tcp_endpoint(*target))
        if not self._wait(monitor.poll, _ANSWER_WAIT_S):
            raise Unreachable("it doesn't finish the key exchange; is it frozen?")
        if recv_monitor_message(monitor)["event"] != zmq.EVENT_HANDSHAKE_SUCCEEDED:
            return None
        try:
            dealer.send(handshake.encode_greeting(hello), sockets.NOBLOCK)
        except zmq.Again as error:
            raise Unreachable("it hung up while connecting") from error
        self._wait(lambda ms: dealer.poll(ms) or monitor.poll(0), _ANSWER_WAIT_S)
        if not dealer.poll(0):
            raise Unreachable("it took the key but doesn't answer; is it frozen?")
        return dealer, monitor, dealer.recv()

    def _dealer(self, target: Address) -> sockets.Socket:
        dealer = sockets.control_socket(self._context, zmq.DEALER, messages.MAX_FRAME_BYTES)
        dealer.curve_serverkey = self._key.node_public
        dealer.curve_publickey = self._key.trainer_public
        dealer.curve_secretkey = self._key.trainer_secret
        dealer.ipv6 = ":" in target.host
        # libzmq must not reconnect, since a new connection is a new session and needs a greeting.
        dealer.reconnect_ivl = -1
        timeout_s = self._options.node_timeout
        interval_s = min(1.0, timeout_s / 8)
        dealer.heartbeat_ivl = int(interval_s * 1000)
        # We set no heartbeat_ttl, which overflows above 65 s. The node times our silence itself.
        wait_ms = (timeout_s - interval_s) * 1000
        dealer.heartbeat_timeout = int(wait_ms) if wait_ms <= _MAX_HEARTBEAT_TIMEOUT_MS else 0
        return dealer

    def _open_data(
        self, target: Address, connection: Connection, encrypt: bool, undo: ExitStack
    ) -> None:
        welcome = connection.welcome
        if encrypt and len(welcome.data_keys) != 2 * KEY_BYTES:
            return  # The node sent no keys, and tensor bytes must not go in the clear.
        data = undo.enter_context(_tcp_socket(target))
        try:
            self._connect(data, Address(target.host, welcome.data_port), _DATA_PORT_WAIT_S)
            data.send(welcome.trainer_token)
            if not hmac.compare_digest(self._read(data, TOKEN_BYTES), welcome.node_token):
                raise ConnectionError(errno.EPROTO, "something else answered")
        except OSError as error:
            problem = f"data port {welcome.data_port}: {error.strerror}"
            if self._options.encrypt:  # With encrypt=True, a single port needs no warning.
                logger.info("using only the control port of %s; %s", target, problem)
            else:
                connection.data_problem = problem
            data.close()
        else:
            data.setblocking(True)
            sockets.tune_data_connection(data)
            connection.data, connection.data_keys = data, welcome.data_keys if encrypt else b""


def _tcp_socket(target: Address) -> socket.socket:
    return socket.socket(socket.AF_INET6 if ":" in target.host else socket.AF_INET)


def _own_name() -> str:
    script = os.path.basename(sys.argv[0]) if sys.argv else ""
    name = f"{script or 'python'} on {socket.gethostname()} (pid {os.getpid()})"
    return name.encode(errors="replace").decode()


def _check(reply: bytes, address: Address, role: str) -> Welcome:
    try:
        theirs = handshake.read_versions(reply)
        if theirs.protocol != PROTOCOL_VERSION:
            raise VersionMismatchError(
                f"{address} speaks rpcloader protocol {theirs.protocol} and this side protocol "
                f"{PROTOCOL_VERSION}. Install the same rpcloader release on both."
            )
        welcome = handshake.read_welcome(reply)
    except messages.MALFORMED as error:
        raise Unreachable(f"its greeting is malformed ({error})") from error
    if role == "trainer" and welcome.python != PYTHON_VERSION:
        raise VersionMismatchError(
            f"{address} runs Python {welcome.python} ({welcome.executable}) and this side Python "
            f"{PYTHON_VERSION}. Pickled code only works within one minor version: start the "
            f"launcher with Python {PYTHON_VERSION}."
        )
    return welcome
