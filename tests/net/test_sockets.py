import contextlib
import signal
import subprocess
import sys
import threading

import pytest
import zmq

from rpcloader.net import sockets
from tests import leaks


@contextlib.contextmanager
def handled(number):
    calls = []
    earlier = signal.signal(number, lambda *_: calls.append(number))
    try:
        yield calls
    finally:
        signal.signal(number, earlier)


def signal_during_term(held, number):
    with held, pytest.raises(zmq.ContextTerminated):
        try:
            held.recv()  # It raises once `term` has begun, which then waits for this socket.
        finally:
            signal.pthread_kill(threading.main_thread().ident, number)


@pytest.mark.parametrize("number", [signal.SIGCHLD, signal.SIGUSR1])
def test_a_signal_during_the_end_of_a_context_leaks_nothing_and_is_still_handled(number):
    before = leaks.descriptors()
    with handled(number) as calls:
        for count in range(1, 21):
            context = sockets.new_context()
            held = context.socket(zmq.PAIR)
            holder = threading.Thread(target=signal_during_term, args=[held, number])
            holder.start()
            context.term()
            holder.join()
            assert not leaks.descriptors() - before
            assert len(calls) >= count


# It has a process of its own, because pytest-timeout uses the same timer.
MONITORS_AMID_SIGNALS = """
import signal, zmq
from rpcloader.net import sockets

signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
for _ in range(50):
    with sockets.new_context() as context:
        for _ in range(40):
            with context.socket(zmq.DEALER) as control:
                with sockets.monitor_of(control, zmq.EVENT_DISCONNECTED):
                    control.disable_monitor()
signal.setitimer(signal.ITIMER_REAL, 0)
"""


def test_signals_do_not_fail_the_opening_of_a_monitor():
    command = [sys.executable, "-c", MONITORS_AMID_SIGNALS]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
