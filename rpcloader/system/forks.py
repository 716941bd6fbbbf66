"""Runs a function in a fork of this process, so that its effects don't reach this process."""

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
    """A call that starts at once in a new fork.

    The fork prints nothing, stops at no breakpoint, and dies with its parent.
    """

    def __init__(self, make: Callable[[], bytes]) -> None:
        self._pipe, write_end = os.pipe()
        try:
            with warnings.catch_warnings():
                # Python warns of forking a process with threads, but torch's own loader does that
                # too.
                warnings.simplefilter("ignore", DeprecationWarning)
                pid = os.fork()
            if pid == 0:
                try:
                    _isolate(but=write_end)
                    try:
                        made = make()
                    finally:
                        # An exit frees memory before it closes files, so the fork of a large
                        # process would keep its locks well after its answer.
                        _give_up_descriptors(but=write_end)
                    with open(write_end, "wb") as pipe:
                        pipe.write(len(made).to_bytes(_LENGTH_BYTES, "little") + made)
                finally:
                    os._exit(0)  # The parent learns of a failure from the missing result.
        except OSError:
            os.close(self._pipe)
            raise
        finally:
            os.close(write_end)
        # Ctrl-C may keep the caller from ever reaching close(), so a finalizer ends the fork too.
        self._end = weakref.finalize(self, _end, os.getpid(), pid, self._pipe)
        self._end.atexit = False

    def has_answered(self, timeout_s: float) -> bool:
        """Waits up to `timeout_s` for the function to return, raise or die."""
        with selectors.PollSelector() as selector:
            selector.register(self._pipe, selectors.EVENT_READ)
            return bool(selector.select(timeout_s))

    def result(self, timeout_s: float = math.inf) -> bytes | None:
        """Returns the function's result, or None if it raised or died. Raises TimeoutError."""
        received, ends = bytearray(), time.monotonic() + timeout_s
        with contextlib.closing(self), selectors.PollSelector() as selector:
            selector.register(self._pipe, selectors.EVENT_READ)
            # We read up to the announced length and not to the pipe's end, since a process that the
            # function has started may keep the pipe open.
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
        """Ends the fork, and any process that the fork has started."""
        self._end()


def _end(parent: int, pid: int, pipe: int) -> None:
    if os.getpid() != parent:
        return
    os.close(pipe)
    # The fork may not lead its process group yet, or may have been reaped already.
    for end in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError):
            end(pid, signal.SIGKILL)
    # Another thread waits for the exit, which is slow for a large process and may never come for
    # one that is stuck in a mount. The garbage collector may call this function while a lock of
    # `threading` is held, so we avoid that module.
    _thread.start_new_thread(_reap, (pid,))


def _reap(pid: int) -> None:
    with contextlib.suppress(ChildProcessError):  # The program ignores SIGCHLD, or reaps all.
        os.waitpid(pid, 0)


def _isolate(but: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # In a group of its own, the fork gets no Ctrl-C or scheduler's signal meant for the program.
    os.setpgid(0, 0)
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    gc.disable()  # Freeing the parent's garbage could call into CUDA, or close its files.
    sys.settrace(None)
    sys.breakpointhook = lambda *_, **__: None
    logging.disable()
    warnings.simplefilter("ignore")
    sys.stdin = sys.stdout = sys.stderr = open(os.devnull, "r+")  # noqa: SIM115
    if debugger := sys.modules.get("pdb"):
        vars(debugger)["set_trace"] = sys.breakpointhook
    # The fork gives up the parent's pipes and sockets. Otherwise subprocess.Popen, which waits for
    # a pipe to close, would wait for the fork, and the fork could write to the parent's peers.
    _give_up_descriptors(but, kinds=("pipe:", "socket:"))


def _give_up_descriptors(but: int, kinds: tuple[str, ...] = ("",)) -> None:
    """Turns the standard streams, and the descriptors of these kinds, into /dev/null.

    Closing them would free their numbers for other files, while their owners still use them.
    """
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(FileNotFoundError):  # This was the listing's own descriptor.
            is_of_kind = os.readlink(f"/proc/self/fd/{descriptor}").startswith(kinds)
            if descriptor <= 2 or (is_of_kind and descriptor != but):
                os.dup2(nowhere, descriptor)
