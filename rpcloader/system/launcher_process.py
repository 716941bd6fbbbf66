"""Starts a launcher as a child process. It needs only the standard library, as on an ssh host."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, NamedTuple

PACKAGE = Path(__file__).parents[1]
_READY_LINE = re.compile(r"rpcloader listening on (\S+):([0-9]+) \(data port ([0-9]+)")


class Listening(NamedTuple):
    # The host is empty if the launcher listens on all of the machine's addresses.
    host: str
    port: int
    data_port: int


def python_path() -> str:
    """Returns a PYTHONPATH that finds whatever this process finds, rpcloader included."""
    paths = [*(os.path.abspath(path) for path in sys.path), str(PACKAGE.parent)]
    return os.pathsep.join(dict.fromkeys(paths))


def python_environment() -> dict[str, str]:
    """Returns the environment for a Python that has our modules, but is outside `rpcloader run`."""
    dropped = ("RPCLOADER_RUN", "RPCLOADER_RUN_OUTERMOST")
    kept = {name: value for name, value in os.environ.items() if name not in dropped}
    return kept | {"PYTHONPATH": python_path()}


class LauncherProcess:
    """A launcher that ends when this process does. Call `wait_until_listening` once."""

    def __init__(
        self,
        flags: Sequence[str],
        log: IO[bytes] | None = None,
        python: Sequence[str] = (sys.executable,),
        key: bytes = b"",
        new_session: bool = False,
    ) -> None:
        """`key` is the content of a key file, for a machine that has none."""
        read_end, write_end = os.pipe()
        command = [*python, "-m", "rpcloader.launch", "--port=0", *flags]
        with contextlib.ExitStack() as until_listening, open(write_end, "wb"):
            self._ready_pipe = until_listening.enter_context(open(read_end))
            key_file = None
            if key:
                # A file with no name is never left behind. A launcher that listens has read it.
                key_file = until_listening.enter_context(tempfile.TemporaryFile(buffering=0))
                until_listening.callback(key_file.truncate, 0)
                key_file.write(key)
                command.append("--key-file=/dev/stdin")
            self.process = subprocess.Popen(
                [*command, f"--owner={os.getpid()}", f"--ready-fd={write_end}"],
                stdin=key_file or subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[write_end],
                env=python_environment(),
                start_new_session=new_session,
            )
            self._until_listening = until_listening.pop_all()

    def wait_until_listening(self) -> Listening | None:
        """Returns None if the launcher has failed to start."""
        with self._until_listening:
            ready = _READY_LINE.match(self._ready_pipe.readline())
        if ready is None:
            return None
        host = "" if ready[1] in ("0.0.0.0", "[::]") else ready[1].strip("[]")
        return Listening(host, int(ready[2]), int(ready[3]))

    def stop(self, number: signal.Signals, wait_s: float | None) -> None:
        """Sends the signal, and kills a launcher that is still there after `wait_s`."""
        self.process.send_signal(number)
        try:
            self.process.wait(wait_s)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
