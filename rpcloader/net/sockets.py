"""ZeroMQ and TCP settings that both sides depend on."""

import socket
from typing import TYPE_CHECKING

import zmq

if TYPE_CHECKING:
    Socket = zmq.Socket[bytes]
    Context = zmq.Context[Socket]
else:
    Socket, Context = zmq.Socket, zmq.Context

# These are plain ints, since arithmetic on pyzmq's enums costs microseconds on the hot path.
_POLLIN = int(zmq.POLLIN)
NOBLOCK = int(zmq.NOBLOCK)
_MAX_ZMQ_SOCKETS = 1 << 15
# The kernel's default is two hours, for which a dead peer's connection would stay open.
_KEEPALIVE_IDLE_S = 60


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
