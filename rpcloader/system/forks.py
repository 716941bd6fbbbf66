"""Runs a function in a fork of this process, so that nothing it does lasts."""

import _thread
import contextlib
import ctypes
import gc
import logging
import math
import os
import selectors
import signal
import sys
import time
import warnings
import weakref
from collections.abc import Callable

_PR_SET_PDEATHSIG = 1
_LENGTH_BYTES = 8
_prctl = ctypes.CDLL(None).prctl


class ForkedCall:
    """Starts at once. It is silent, stops at no breakpoint, and dies with its parent."""

    def __init__(self, make: Callable[[], bytes]) -> None:
        self._pipe, write_end = os.pipe()
        try:
            with warnings.catch_warnings():
                # torch's own workers are forked from a trainer with threads too.
                warnings.simplefilter("ignore", DeprecationWarning)
                pid = os.fork()
            if pid == 0:
                try:
                    _isolate(but=write_end)
                    made = make()
                    with open(write_end, "wb") as pipe:
                        pipe.write(len(made).to_bytes(_LENGTH_BYTES, "little") + made)
                finally:
                    os._exit(0)  # The parent learns of a failure from the missing result.
        except OSError:
            os.close(self._pipe)
            raise
        finally:
            os.close(write_end)
        # An interrupt may keep its maker from ever calling close().
        self._end = weakref.finalize(self, _end, os.getpid(), pid, self._pipe)
        self._end.atexit = False

    def has_answered(self, timeout_s: float) -> bool:
        """Waits up to `timeout_s` for the function to return, raise or die."""
        with selectors.PollSelector() as selector:
            selector.register(self._pipe, selectors.EVENT_READ)
            return bool(selector.select(timeout_s))

    def result(self, timeout_s: float = math.inf) -> bytes | None:
        """What the function returned, or None if it raised or died. Raises TimeoutError."""
        received, ends = bytearray(), time.monotonic() + timeout_s
        with contextlib.closing(self), selectors.PollSelector() as selector:
            selector.register(self._pipe, selectors.EVENT_READ)
            # By its length, since a process that it has started may keep the pipe open.
            while len(received) < _LENGTH_BYTES + int.from_bytes(
                received[:_LENGTH_BYTES], "little"
            ):
                if not selector.select(None if ends == math.inf else ends - time.monotonic()):
                    raise TimeoutError
                if not (piece := os.read(self._pipe, 1 << 20)):
                    return None
                received += piece
        return bytes(received[_LENGTH_BYTES:])

    def close(self) -> None:
        """Ends it, and whatever it has started."""
        self._end()


def _end(parent: int, pid: int, pipe: int) -> None:
    if os.getpid() != parent:
        return
    os.close(pipe)
    # It may not lead its group yet, or may have been reaped already.
    for end in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError):
            end(pid, signal.SIGKILL)
    # A large process is slow to exit, and one that is stuck in a mount may never do so. The
    # collector may call this while a lock of `threading` is held, so we avoid that module.
    _thread.start_new_thread(_reap, (pid,))


def _reap(pid: int) -> None:
    with contextlib.suppress(ChildProcessError):  # The program ignores SIGCHLD, or reaps all.
        os.waitpid(pid, 0)


def _isolate(but: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.setpgid(0, 0)  # The program's handlers must not run here too, on Ctrl-C or at a time limit.
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    gc.disable()  # Freeing the parent's garbage could call into CUDA, or close its files.
    sys.settrace(None)
    sys.breakpointhook = lambda *_, **__: None
    logging.disable()
    warnings.simplefilter("ignore")
    sys.stdin = sys.stdout = sys.stderr = nowhere = open(os.devnull, "r+")  # noqa: SIM115
    if debugger := sys.modules.get("pdb"):
        vars(debugger)["set_trace"] = sys.breakpointhook
    # Whoever waits for one of the parent's pipes to close must not wait for this process, as
    # subprocess.Popen would. Nor may this one speak on the parent's connections.
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(FileNotFoundError):  # The listing's own descriptor.
            is_channel = os.readlink(f"/proc/self/fd/{descriptor}").startswith(("pipe:", "socket:"))
            if descriptor <= 2 or (is_channel and descriptor != but):
                os.dup2(nowhere.fileno(), descriptor)
