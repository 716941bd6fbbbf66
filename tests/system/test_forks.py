import contextlib
import fcntl
import os
import signal

import psutil
import pytest

from rpcloader.system.forks import ForkedCall
from tests.nodes import wait_until


def test_a_call_that_is_dropped_leaves_no_process_and_no_pipe():
    own = psutil.Process()
    children, descriptors = {*own.children()}, {*os.listdir("/proc/self/fd")}
    call = ForkedCall(signal.pause)
    [fork] = {*own.children()} - children
    del call
    wait_until(lambda: not fork.is_running())
    assert {*os.listdir("/proc/self/fd")} <= descriptors


def test_a_fork_that_has_answered_holds_no_lock_however_slow_its_exit(tmp_path):
    (path := tmp_path / "labels").touch()

    def lock_and_answer():
        pytest.MonkeyPatch().setattr(os, "_exit", lambda _: signal.pause())
        fcntl.flock(os.open(path, os.O_RDONLY), fcntl.LOCK_SH)
        return b"answer"

    with contextlib.closing(ForkedCall(lock_and_answer)) as call, open(path) as file:
        assert call.has_answered(60)
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert call.result() == b"answer"
