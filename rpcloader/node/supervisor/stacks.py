"""Asks a process that may be stuck for its Python stack."""

import fcntl
import os
from collections.abc import Callable
from contextlib import suppress

from rpcloader.node.shared.commands import STACK_SIGNAL
from rpcloader.node.shared.posix import anonymous_file
from rpcloader.system.event_loop import EventLoop

_ANSWER_WAIT_S = 0.3
_MAX_DUMP_BYTES = 64 << 10


class StackFile:
    """The file to which all of one trainer's processes write theirs. It is made on first use."""

    def __init__(self, event_loop: EventLoop) -> None:
        self._event_loop = event_loop
        self._fd: int | None = None

    def fileno(self) -> int:
        if self._fd is None:
            self._fd = anonymous_file(b"stacks")
            fcntl.fcntl(self._fd, fcntl.F_SETFL, os.O_APPEND)
        return self._fd

    def ask(self, pid: int | None, answer: Callable[[str], None]) -> None:
        """The answer is empty if the process gives none, as in a call that no signal interrupts."""
        if pid is None or self._fd is None:
            answer("")
            return
        os.ftruncate(self._fd, 0)
        with suppress(ProcessLookupError):
            os.kill(pid, STACK_SIGNAL)
        self._event_loop.after(_ANSWER_WAIT_S, lambda: answer(self._read()))

    def _read(self) -> str:
        dump = b"" if self._fd is None else os.pread(self._fd, _MAX_DUMP_BYTES, 0)
        return dump.decode(errors="replace")

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
        self._fd = None
