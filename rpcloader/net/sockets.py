"""ZeroMQ and TCP settings that both sides depend on."""

import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import zmq

if TYPE_CHECKING:
    Socket = zmq.Socket[bytes]
    _ZmqContext = zmq.Context[Socket]
else:
    Socket, _ZmqContext = zmq.Socket, zmq.Context

# These are plain ints, since arithmetic on pyzmq's enums costs microseconds on the hot path.
_POLLIN = int(zmq.POLLIN)
NOBLOCK = int(zmq.NOBLOCK)
_MAX_ZMQ_SOCKETS = 1 << 15
# The kernel's default is two hours, for which a dead peer's connection would stay open.
_KEEPALIVE_IDLE_S = 60


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Keeps signals from this thread during a call that pyzmq doesn't retry when interrupted.

    A child's exit is such a signal in any process that has used torch's workers, as torch handles
    SIGCHLD. Ctrl-C still gets through, so that the user can end a long wait.
    """
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGINT})
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


class Context(_ZmqContext):
    """A ZeroMQ context that ends completely, even while the process receives signals."""

    def term(self) -> None:
        # If interrupted, pyzmq forgets the context. Its thread and its descriptors would leak, and
        # lingering messages would not be waited for.
        with _signals_deferred():
            super().term()


def new_context() -> Context:
    context = Context()
    context.set(zmq.MAX_SOCKETS, _MAX_ZMQ_SOCKETS)
    return context


def control_socket(context: Context, kind: int, max_frame_bytes: int) -> Socket:
    control = context.socket(kind)
    control.linger = 0
    control.maxmsgsize = max_frame_bytes
    # The queues have no limit, since with heartbeats on a full receive queue aborts libzmq 4.3.5.
    # Our own flow control bounds their memory.
    control.rcvhwm = 0
    control.sndhwm = 0
    control.tcp_keepalive = 1
    control.tcp_keepalive_idle = _KEEPALIVE_IDLE_S
    return control


def monitor_of(control: Socket, events: int) -> Socket:
    with _signals_deferred():
        return control.get_monitor_socket(events)


def has_input(source: Socket) -> bool:
    """Returns whether a message is waiting.

    ZeroMQ's descriptor is edge-triggered, so call this when it fires and after every send.
    """
    events = source.get(zmq.EVENTS)
    return isinstance(events, int) and bool(events & _POLLIN)


def tcp_endpoint(ip: str, port: int) -> str:
    return f"tcp://[{ip}]:{port}" if ":" in ip else f"tcp://{ip}:{port}"


def tune_data_connection(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_IDLE_S)
