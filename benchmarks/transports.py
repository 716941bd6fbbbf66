"""Two bare ways to move a batch over loopback, from a memfd into a reused buffer.

Run as a module, this is the sender: it answers each one-byte request with the whole message.
"""

import mmap
import os
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import zmq

HOST = "127.0.0.1"
CHUNK_BYTES = 1 << 20
TIMEOUT_S = 30
REQUEST = b"?"


def _chunks(buffer: memoryview) -> Iterator[memoryview]:
    return (buffer[start : start + CHUNK_BYTES] for start in range(0, len(buffer), CHUNK_BYTES))


class Tcp:
    """One sendfile, and one recv_into that needs the GIL again only when all has arrived."""

    def __init__(self, port: int) -> None:
        self._socket = socket.create_connection((HOST, port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # settimeout would make the socket non-blocking, and MSG_WAITALL would not wait.
        timeout = struct.pack("ll", TIMEOUT_S, 0)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeout)

    def request(self) -> None:
        self._socket.sendall(REQUEST)

    def receive(self, buffer: memoryview) -> None:
        while buffer:  # A signal can cut the wait short.
            received = self._socket.recv_into(buffer, 0, socket.MSG_WAITALL)
            if not received:
                raise ConnectionError("the sender closed the connection")
            buffer = buffer[received:]

    def close(self) -> None:
        self._socket.close()

    @staticmethod
    def serve(memfd: int, size: int) -> None:
        with socket.create_server((HOST, 0)) as listener:
            print(listener.getsockname()[1], flush=True)
            connection, _ = listener.accept()
        with connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while connection.recv(len(REQUEST)):
                sent = 0
                while sent < size:
                    sent += os.sendfile(connection.fileno(), memfd, sent, size - sent)


class ZeroMq:
    """Zero-copy messages of 1 MiB, the size at which ZeroMQ is fastest."""

    def __init__(self, port: int) -> None:
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.PAIR)
        self._socket.rcvtimeo = TIMEOUT_S * 1000
        self._socket.connect(f"tcp://{HOST}:{port}")

    def request(self) -> None:
        self._socket.send(REQUEST)

    def receive(self, buffer: memoryview) -> None:
        for chunk in _chunks(buffer):
            if self._socket.recv_into(chunk) != len(chunk):
                raise ConnectionError("a message of the wrong size arrived")

    def close(self) -> None:
        self._context.destroy(linger=0)

    @staticmethod
    def serve(memfd: int, size: int) -> None:
        message = memoryview(mmap.mmap(memfd, size))
        with zmq.Context() as context, context.socket(zmq.PAIR) as sender:
            sender.bind(f"tcp://{HOST}:*")
            print(sender.last_endpoint.decode().rpartition(":")[2], flush=True)
            while sender.recv():
                for chunk in _chunks(message):
                    sender.send(chunk, copy=False)


TRANSPORTS = {"TCP": Tcp, "ZeroMQ": ZeroMq}


@contextmanager
def _random_memfd(size: int) -> Iterator[int]:
    with open(os.memfd_create("message"), "w+b") as file:
        file.write(os.urandom(size))
        file.flush()
        yield file.fileno()


if __name__ == "__main__":
    name, size = sys.argv[1], int(sys.argv[2])
    with _random_memfd(size) as memfd:
        TRANSPORTS[name].serve(memfd, size)
