"""Connects to nodes as an observer, which holds no worker and doesn't put off `--idle-exit`."""

import functools
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from importlib import metadata
from typing import TypeVar

import zmq

from rpcloader.errors import AuthenticationError, VersionMismatchError
from rpcloader.net import messages, sockets
from rpcloader.net.addresses import Address
from rpcloader.net.dialer import Connection, Dialer, Unreachable
from rpcloader.net.encryption import RECORD_BYTES, ciphers
from rpcloader.net.handshake import PYTHON_VERSION, Welcome
from rpcloader.net.keys import Key
from rpcloader.net.pool_options import PoolOptions
from rpcloader.system import limits
from rpcloader.system.text import without_build
from rpcloader.system.vectored_io import move_all
from rpcloader.version import __version__

_ANSWER_WAIT_S = 5.0
_SLICE_MS = 50
_MAX_VISITS_AT_ONCE = 256

Result = TypeVar("Result")
Expected = TypeVar("Expected", bound=messages.Message)


class Visit:
    """An observer's open connection to one node."""

    def __init__(self, connection: Connection, stop: threading.Event) -> None:
        self.welcome, self.data_problem = connection.welcome, connection.data_problem
        self._connection, self._stop = connection, stop
        self._messages = self._read_messages()
        _, self._decryptor = ciphers(connection.data_keys, "trainer")
        self._receive_bytes: Callable[[int], None] = self._receive_chunks
        if connection.data:
            connection.data.settimeout(_ANSWER_WAIT_S)
            self._receive_bytes = partial(self._receive_data, connection.data)

    def status(self) -> messages.Status:
        self._send(messages.AskStatus())
        return self._receive(messages.Status)

    def download(self, size: int) -> None:
        """Takes `size` bytes from the node, by the route that tensors would take."""
        self._send(messages.Echo(size))
        self._receive_bytes(size)

    def _receive_chunks(self, size: int) -> None:
        while size > 0:
            size -= len(self._receive(messages.Chunk).data)
            self._send(messages.Ack())

    def _receive_data(self, data: socket.socket, size: int) -> None:
        assert self._decryptor  # The dialer opens no data connection without keys.
        scrap = memoryview(bytearray(min(size, RECORD_BYTES)))
        views = (scrap[: size - done] for done in range(0, size, RECORD_BYTES))
        for room in self._decryptor.decrypt(views):
            if not move_all([room], lambda rest, _: data.recv_into(rest[0])):
                raise Unreachable("it closed the data connection; see the launcher's log")

    def _send(self, message: messages.Message) -> None:
        try:
            self._connection.control.send(messages.encode_frames([message])[0], sockets.NOBLOCK)
        except zmq.Again as error:
            raise Unreachable("it hung up; see the launcher's log") from error

    def _receive(self, kind: type[Expected]) -> Expected:
        while not isinstance(message := next(self._messages), kind):
            if isinstance(message, messages.Goodbye):
                raise Unreachable(f"it hung up: {message.reason}")
        return message

    def _read_messages(self) -> Iterator[messages.Message]:
        while True:
            self._wait_for_frame()
            yield from messages.decode_for_trainer(self._connection.control.recv())

    def _wait_for_frame(self) -> None:
        for _ in range(int(_ANSWER_WAIT_S * 1000 / _SLICE_MS)):
            if self._connection.control.poll(_SLICE_MS):
                return
            if self._stop.is_set() or self._connection.monitor.poll(0):
                raise Unreachable("it hung up; see the launcher's log")
        raise Unreachable("it stopped answering; is it frozen?")


class Observer:
    """Connects to nodes to ask about them, which takes the key but starts no worker."""

    def __init__(self, key: Key) -> None:
        limits.allow_many_descriptors()
        self.key = key
        self._context = sockets.new_context()
        self._stop = threading.Event()
        self._turns = threading.Semaphore(_MAX_VISITS_AT_ONCE)

    @contextmanager
    def visit(self, address: Address, data_port: bool) -> Iterator[Visit]:
        """Connects to a node, or raises Unreachable, AuthenticationError or VersionMismatchError.

        The messages call the node "it", so that nodes with one problem can share a line.
        """
        dialer = Dialer(self._context, self.key, PoolOptions(self.key.path), self._stop)
        try:
            connection = dialer.dial(address, "observer", data_port)
            try:
                yield Visit(connection, self._stop)
            finally:
                connection.close()
        except (AuthenticationError, VersionMismatchError) as error:
            raise type(error)(str(error).replace(str(address), "it", 1)) from error
        except (OSError, zmq.ZMQError, messages.ProtocolError) as error:
            raise Unreachable(f"the connection failed ({error}); see the launcher's log") from error

    def in_background(
        self, ask: Callable[["Observer", Address], Result], address: Address
    ) -> Future[Result]:
        """Runs `ask` on a new thread. This blocks only while very many visits are under way."""
        future: Future[Result] = Future()

        def run() -> None:
            try:
                future.set_result(ask(self, address))
            except Exception as error:
                future.set_exception(error)
            finally:
                self._turns.release()

        self._turns.acquire()
        # An executor's threads are joined at exit, so a stuck name lookup would delay Ctrl-C.
        threading.Thread(target=run, name="rpcloader-observer", daemon=True).start()
        return future

    def close(self) -> None:
        self._stop.set()
        self._context.term()


def python_problem(welcome: Welcome) -> str:
    """Says why a trainer here would refuse the node's Python, or returns nothing."""
    if welcome.python == PYTHON_VERSION:
        return ""
    return (
        f"it runs Python {welcome.python} ({welcome.executable}) and this side {PYTHON_VERSION}. "
        f"Start the launcher with Python {PYTHON_VERSION}, or the trainer with {welcome.python}."
    )


def library_warning(welcome: Welcome, libraries: dict[str, str]) -> str:
    """Describes the differences in versions that a trainer tolerates, or returns nothing."""
    differences = []
    for name, theirs in {"rpcloader": welcome.version, **libraries}.items():
        ours = _own_version(name) or theirs
        if without_build(ours) != without_build(theirs):
            differences.append(f"{name} {theirs} (here {ours})")
    if not differences:
        return ""
    return (
        f"it has {' and '.join(differences)}, so batches may differ from local ones; install the "
        "same versions on both"
    )


@functools.cache
def _own_version(name: str) -> str | None:
    if name == "rpcloader":
        return __version__
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
