"""Runs a function in a fork of this process, so that nothing it does lasts."""

import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable


class ForkedCall:
    """Starts at once. It is silent, and stops at no breakpoint."""

    def __init__(self, make: Callable[[], bytes]) -> None:
        read_end, write_end = os.pipe()
        with open(write_end, "wb") as pipe:
            self._pipe = open(read_end, "rb")  # noqa: SIM115
            with warnings.catch_warnings():
                # torch's own workers are forked from a trainer with threads too.
                warnings.simplefilter("ignore", DeprecationWarning)
                self._pid = os.fork()
            if self._pid == 0:
                try:
                    _silence()
                    pipe.write(make())
                    pipe.flush()
                except BaseException:
                    traceback.print_exc(file=sys.__stderr__)
                finally:
                    os._exit(0)

    def result(self) -> bytes:
        """What the function returned, or nothing if it raised or its process died."""
        try:
            return self._pipe.read()
        finally:
            self._pipe.close()
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)


def _silence() -> None:
    sys.settrace(None)
    sys.breakpointhook = lambda *_, **__: None
    sys.stdin = sys.stdout = sys.stderr = open(os.devnull, "r+")  # noqa: SIM115
