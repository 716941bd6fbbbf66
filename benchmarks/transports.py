"""Two bare ways to move an encrypted batch over loopback, from memory into a reused buffer.

Run as a module, this is the sender: it answers each one-byte request with the whole message.
"""

import os
import socket
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from queue import LifoQueue

import zmq

from rpcloader.net.encryption import (
    KEY_BYTES,
    TAG_BYTES,
    Decryptor,
    Encryptor,
    record_room,
    records_of,
    wire_size,
)
from rpcloader.trainer.io.data_connection import RECORD_BUFFERS

HOST = "127.0.0.1"
KEY = bytes(KEY_BYTES)
TIMEOUT_S = 30
REQUEST = b"?"


class Tcp:
    """As the loader does it: one thread receives a whole record while another decrypts the last."""

    def __init__(self, port: int) -> None:
        self._socket = socket.create_connection((HOST, port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # settimeout would make the socket non-blocking, and MSG_WAITALL would not wait.
        timeout = struct.pack("ll", TIMEOUT_S, 0)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeout)
        self._decryptor, self._decrypting = Decryptor(KEY), ThreadPoolExecutor(1)
        self._free_rooms: LifoQueue[memoryview] = LifoQueue()
        for _ in range(RECORD_BUFFERS):
            self._free_rooms.put(record_room())

    def request(self) -> None:
        self._socket.sendall(REQUEST)

    def receive(self, buffer: memoryview) -> None:
        """As in the loader, the last records are decrypted while the next message arrives."""
        for record in records_of([buffer]):
            room = self._free_rooms.get(timeout=TIMEOUT_S)
            self._fill(room[: wire_size(record)])
            self._decrypting.submit(self._decrypt, room, record)

    def _decrypt(self, room: memoryview, record: list[memoryview]) -> None:
        self._decryptor.decrypt_record(room[: wire_size(record)], record)
        self._free_rooms.put(room)

    def _fill(self, buffer: memoryview) -> None:
        while buffer:  # A signal can cut the wait short.
            received = self._socket.recv_into(buffer, 0, socket.MSG_WAITALL)
            if not received:
                raise ConnectionError("the sender closed the connection")
            buffer = buffer[received:]

    def close(self) -> None:
        self._socket.close()
        self._decrypting.shutdown()

    @staticmethod
    def serve(message: memoryview) -> None:
        encryptor = Encryptor(KEY)
        with socket.create_server((HOST, 0)) as listener:
            print(listener.getsockname()[1], flush=True)
            connection, _ = listener.accept()
        with connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while connection.recv(len(REQUEST)):
                for piece in encryptor.encrypt([message]):
                    connection.sendall(piece)


class ZeroMq:
    """A zero-copy message for each record. libzmq's thread receives while this one decrypts."""

    def __init__(self, port: int) -> None:
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.PAIR)
        self._socket.rcvtimeo = TIMEOUT_S * 1000
        self._socket.connect(f"tcp://{HOST}:{port}")
        self._decryptor = Decryptor(KEY)

    def request(self) -> None:
        self._socket.send(REQUEST)

    def receive(self, buffer: memoryview) -> None:
        for record in records_of([buffer]):
            self._decryptor.decrypt_record(self._socket.recv(copy=False).buffer, record)

    def close(self) -> None:
        self._context.destroy(linger=0)

    @staticmethod
    def serve(message: memoryview) -> None:
        encryptor, records = Encryptor(KEY), list(records_of([message]))
        # The receiver asks one message ahead, so a room has been sent before its next turn.
        rooms = cycle([record_room() for _ in range(2 * len(records))])
        with zmq.Context() as sockets, sockets.socket(zmq.PAIR) as sender:
            sender.bind(f"tcp://{HOST}:*")
            print(sender.last_endpoint.decode().rpartition(":")[2], flush=True)
            while sender.recv():
                for [view] in records:
                    sealed, cipher = next(rooms)[: wire_size([view])], encryptor._next_cipher()
                    context = cipher.encryptor()
                    context.update_into(view, sealed)
                    context.finalize()
                    sealed[-TAG_BYTES:] = context.tag
                    sender.send(sealed, copy=False)


TRANSPORTS = {"TCP": Tcp, "ZeroMQ": ZeroMq}


if __name__ == "__main__":
    TRANSPORTS[sys.argv[1]].serve(memoryview(os.urandom(int(sys.argv[2]))))
