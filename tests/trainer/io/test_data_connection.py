"""The trainer's threads for one encrypted data connection, against a socket that we write to."""

import os
import queue
import socket
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest

from rpcloader.net.encryption import KEY_BYTES, AlteredRecord, ciphers
from rpcloader.trainer.io.data_connection import Transfers

WAIT_S = 30
# More than a socket holds, so it can be sent only while the other end reads.
BATCH = bytes(range(256)) * (1 << 15)


@pytest.fixture
def link():
    keys, events = os.urandom(2 * KEY_BYTES), queue.SimpleQueue()
    encryptor, _ = ciphers(keys, "node")
    node, trainer = socket.socketpair()
    node.settimeout(WAIT_S)
    with node, trainer, closing(Transfers(trainer, keys, WAIT_S, events.put)) as transfers:

        def expect(when_done):
            room = memoryview(bytearray(len(BATCH)))
            download = SimpleNamespace(tensor_room=[room], decode=lambda: None)
            transfers.finish(download, lambda: when_done(download))

        def sealed():
            return b"".join(map(bytes, encryptor.encrypt([memoryview(BATCH)])))

        yield SimpleNamespace(
            expect=expect, sealed=sealed, send=node.sendall, events=events, close=transfers.close
        )


def test_the_next_batch_is_received_while_one_is_being_finished(link):
    both_sent = threading.Event()
    link.expect(lambda download: both_sent.wait(2 * WAIT_S) and link.events.put(download))
    link.expect(link.events.put)
    link.send(link.sealed() + link.sealed())
    both_sent.set()
    first, second = (link.events.get(timeout=WAIT_S) for _ in range(2))
    assert first.tensor_room == second.tensor_room == [BATCH]
    assert first.started_at < first.ended_at <= second.started_at < second.ended_at


def test_nothing_is_handed_over_from_an_altered_record_on(link):
    for _ in range(3):  # The third waits for a room that never comes free.
        link.expect(link.events.put)
    altered = bytearray(link.sealed())
    altered[99] ^= 1
    link.send(altered + link.sealed())
    assert isinstance(link.events.get(timeout=WAIT_S), AlteredRecord)
    link.close()
    while not link.events.empty():  # Closing may cut the second transfer short.
        assert isinstance(link.events.get(), ConnectionError)
