"""The check that every test file ends with sees each kind of thing that a pool opens."""

import os
import socket
import tempfile
import threading

import pytest

from rpcloader.node.shared.posix import anonymous_file
from tests import leaks


def unnamed_file():
    with tempfile.TemporaryFile() as file:
        return [os.dup(file.fileno())]


@pytest.mark.parametrize(
    "open_some",
    [os.pipe, unnamed_file, lambda: [anonymous_file()], lambda: [socket.socket().detach()]],
    ids=["pipe", "unnamed file", "memfd", "socket"],
)
def test_a_descriptor_is_seen(open_some):
    before, opened = leaks.descriptors(), open_some()
    seen = {number for number, _ in leaks.descriptors() - before}
    for number in opened:
        os.close(number)
    assert seen >= set(opened)


def test_a_thread_is_seen_whatever_its_name():
    before, done = leaks.threads(), threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    seen = leaks.threads() - before
    done.set()
    thread.join()
    assert thread in seen
