"""The node's control socket. Only a peer that proves the key gets a frame through it."""

import contextlib
import hmac
import logging
import socket
import struct
import time
from collections.abc import Callable, Iterator

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from rpcloader.net import sockets
from rpcloader.net.keys import Key
from rpcloader.net.messages import MAX_NODE_FRAME_BYTES
from rpcloader.node.supervisor import descriptors
from rpcloader.system.event_loop import EventLoop

logger = logging.getLogger(__name__)

_ZAP_ENDPOINT = "inproc://zeromq.zap.01"
_ZAP_DOMAIN = b"rpcloader"
_ZAP_ENFORCE_DOMAIN = 93
_SEND_MORE = int(zmq.SNDMORE) | sockets.NOBLOCK
_FRAMES_PER_TURN = 64
_LAST_WORDS_MS = 200
HANDSHAKE_WAIT_S = 5.0
# Linux's struct tcp_info, as far as tcpi_last_data_recv, in milliseconds.
_TCP_INFO = struct.Struct("52xI")


@contextlib.contextmanager
def _borrowed(descriptor: int) -> Iterator[socket.socket]:
    """Wraps one of libzmq's sockets without copying it, since no descriptor may be free."""
    connection = socket.socket(fileno=descriptor)
    try:
        yield connection
    finally:
        connection.detach()


def silent_for_s(descriptor: int) -> float:
    """Returns how long a connection has been silent, by the kernel, as libzmq hides heartbeats.

    libzmq's own timer for a peer's heartbeats is not enough. Only a heartbeat starts that timer,
    any other message cancels it, and it wraps around after 65 s.
    """
    try:
        with _borrowed(descriptor) as connection:
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    except OSError:
        return 0.0  # The connection has just closed, which the monitor reports.
    return int(_TCP_INFO.unpack(info)[0]) / 1000


class ControlPort:
    """A ZeroMQ ROUTER with CURVE. It hands on frames with their sender, and parses none."""

    def __init__(
        self,
        event_loop: EventLoop,
        listener: socket.socket,
        key: Key,
        on_frame: Callable[[bytes, bytes], None],
        on_disconnect: Callable[[], None],
    ) -> None:
        self._on_frame, self._on_disconnect = on_frame, on_disconnect
        self._trainer_key: bytes = z85.decode(key.trainer_public)
        self._port = listener.getsockname()[1]
        # When each connection that has yet to send a frame was accepted, by descriptor, oldest
        # first.
        self._unauthenticated: dict[int, float] = {}
        self._context = sockets.new_context()
        # The handler that checks keys is bound first. Without one, CURVE would admit anyone who has
        # the node's public key.
        self._zap = self._context.socket(zmq.REP)
        self._zap.linger = 0
        self._zap.bind(_ZAP_ENDPOINT)
        router = self._router = sockets.control_socket(
            self._context, zmq.ROUTER, MAX_NODE_FRAME_BYTES
        )
        router.curve_server = True
        router.curve_secretkey = key.node_secret
        router.zap_domain = _ZAP_DOMAIN
        router.set(_ZAP_ENFORCE_DOMAIN, 1)
        router.router_mandatory = True
        router.ipv6 = listener.family == socket.AF_INET6
        self._monitor = sockets.monitor_of(router, zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        endpoint = sockets.tcp_endpoint(*listener.getsockname()[:2])
        router.set(zmq.USE_FD, listener.detach())
        router.bind(endpoint)
        for source, read in (
            (self._zap, self._check_keys),
            (self._monitor, self._read_events),
            (router, self.read),
        ):
            event_loop.watch(source, read)
            read()

    def _check_keys(self) -> None:
        while sockets.has_input(self._zap):
            version, request, domain, address, _, mechanism, *keys = self._zap.recv_multipart()
            known = (
                (domain, mechanism) == (_ZAP_DOMAIN, b"CURVE")
                and len(keys) == 1
                and hmac.compare_digest(keys[0], self._trainer_key)
            )
            if not known:
                logger.warning("refused %s, which holds another key", address.decode())
            self._zap.send_multipart([version, request, b"200" if known else b"400", b"", b"", b""])

    def _read_events(self) -> None:
        self._note_events()
        while len(self._unauthenticated) > descriptors.max_unauthenticated():
            self._hang_up(next(iter(self._unauthenticated)))

    def _note_events(self) -> None:
        while sockets.has_input(self._monitor):
            event = recv_monitor_message(self._monitor)
            descriptor = int(event["value"])
            was_unauthenticated = self._unauthenticated.pop(descriptor, None) is not None
            if event["event"] == zmq.EVENT_ACCEPTED:
                self._unauthenticated[descriptor] = time.monotonic()
            elif not was_unauthenticated:
                self._on_disconnect()

    def drop_slow_handshakes(self, now: float) -> None:
        self.read()  # A trainer's greeting may be waiting, if this process has been held up.
        self._read_events()
        for descriptor, accepted_at in list(self._unauthenticated.items()):
            if now - accepted_at > HANDSHAKE_WAIT_S:
                self._hang_up(descriptor)

    def _hang_up(self, descriptor: int) -> None:
        """Shuts the TCP socket down, which makes libzmq close it. libzmq has no call for that."""
        del self._unauthenticated[descriptor]
        # The connection may have just closed, and another file may have its descriptor by now.
        with contextlib.suppress(OSError), _borrowed(descriptor) as connection:
            if connection.family != socket.AF_UNIX and connection.getsockname()[1] == self._port:
                connection.shutdown(socket.SHUT_RDWR)

    def authenticate_sender(self) -> int:
        """Stops counting the current frame's connection as unauthenticated, so that it stays open.

        Returns the descriptor of the connection's TCP socket, which libzmq owns.
        """
        descriptor = int(self._sender.get(zmq.SRCFD))
        self._note_events()  # A first frame can arrive before the monitor's event for it.
        self._unauthenticated.pop(descriptor, None)
        self._read_events()
        return descriptor

    def has_input(self) -> bool:
        return sockets.has_input(self._router)

    def read(self) -> None:
        router = self._router
        for _ in range(_FRAMES_PER_TURN):
            if not sockets.has_input(router):
                return
            self._sender, frame = router.recv(copy=False), router.recv()
            while router.get(zmq.RCVMORE):
                frame = b""  # No trainer sends more parts, so we treat this frame as malformed.
                router.recv()
            self._on_frame(self._sender.bytes, frame)

    def send(self, peer: bytes, frame: bytes) -> bool:
        """Sends one frame. Returns False if the peer is no longer connected."""
        try:
            self._router.send(peer, _SEND_MORE)
        except zmq.ZMQError as error:
            if error.errno in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                return False
            raise
        self._router.send(frame, sockets.NOBLOCK)
        return True

    def close(self) -> None:
        self._router.disable_monitor()
        self._monitor.close(linger=0)
        self._router.close(linger=_LAST_WORDS_MS)
        self._zap.close()
        self._context.term()
