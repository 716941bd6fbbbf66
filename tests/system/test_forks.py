import os
import signal

import psutil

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
