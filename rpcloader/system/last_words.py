"""Prints a text on stderr when this process dies with no chance to, as by SIGTERM or SIGKILL.

A handler for SIGTERM would change the program: Python runs one only between calls, so a trainer
that hangs in a collective would no longer end. A small shell waits for the process's end instead.
"""

import os
import subprocess
import tempfile
import weakref

# Standard input is a pipe that closes with this process, and standard output is the text's file.
# The shell goes into the background, so that it is no child for the program to wait for.
_WATCHER = """
trap '' TERM INT HUP USR1 USR2
exec 3<&0 4<&1 1>&2
{ read -r _ <&3; while IFS= read -r line; do printf '%s\\n' "$line"; done <&4; } &
"""

_open: "weakref.WeakSet[LastWords]" = weakref.WeakSet()


class LastWords:
    """Holds the text until `withdraw` is called. In a fork of this process it does nothing."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        watcher = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHER],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=self._file,
            env={},
            cwd="/",
            start_new_session=True,
        )
        watcher.wait()
        assert watcher.stdin
        self._pipe = watcher.stdin
        _open.add(self)

    def set(self, text: str) -> None:
        if not self._file.closed:
            # This leaves the file's position, which the shell shares, at the start.
            written = os.pwrite(self._file.fileno(), text.encode(errors="backslashreplace"), 0)
            self._file.truncate(written)

    def withdraw(self) -> None:
        self.set("")
        self._close()

    def _close(self) -> None:
        self._file.close()
        self._pipe.close()


def _close_inherited() -> None:
    for last_words in _open:
        last_words._close()


os.register_at_fork(after_in_child=_close_inherited)
