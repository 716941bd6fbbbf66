"""The launcher that a job runs. This needs only the standard library, as an ssh host may have."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import IO, NamedTuple

from rpcloader.system.python_path import python_path
from rpcloader.system.text import plain

_LAST_LINES = 12
_TAIL_BYTES = 8192
_READY_LINE = re.compile(r"rpcloader listening on (\S+):([0-9]+) \(data port ([0-9]+)")


class Listening(NamedTuple):
    # Empty if it listens on all of the machine's addresses.
    host: str
    port: int
    data_port: int


def python_environment() -> dict[str, str]:
    """For a Python that should find whatever this one finds, and not be under `rpcloader run`."""
    dropped = ("RPCLOADER_RUN", "RPCLOADER_RUN_OUTERMOST")
    kept = {name: value for name, value in os.environ.items() if name not in dropped}
    return kept | {"PYTHONPATH": python_path()}


def start_launcher(
    flags: Sequence[str],
    log: IO[bytes] | None = None,
    python: Sequence[str] = (sys.executable,),
    key: bytes = b"",
) -> tuple["subprocess.Popen[bytes]", Listening | None]:
    """Returns it with where it listens, or with None if it failed. It ends with this process.

    `key` is the content of a key file, for a machine that has none.
    """
    read_end, write_end = os.pipe()
    command = [*python, "-m", "rpcloader.launch", "--port=0", *flags]
    # A file with no name is never left behind. The launcher has read it once it listens.
    with open(read_end) as pipe, tempfile.TemporaryFile(buffering=0) as key_file:
        if key:
            key_file.write(key)
            command.append("--key-file=/dev/stdin")
        try:
            process = subprocess.Popen(
                [*command, f"--owner={os.getpid()}", f"--ready-fd={write_end}"],
                stdin=key_file,
                stdout=log,
                stderr=log,
                pass_fds=[write_end],
                env=python_environment(),
            )
        finally:
            os.close(write_end)
        ready = _READY_LINE.match(pipe.readline())
        key_file.truncate(0)
    if ready is None:
        return process, None
    host = "" if ready[1] in ("0.0.0.0", "[::]") else ready[1].strip("[]")
    return process, Listening(host, int(ready[2]), int(ready[3]))


def last_lines(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
    return quoted_end(log.read().decode(errors="replace"))


def quoted_end(text: str) -> str:
    """Its last lines, indented to stand under a message."""
    return "\n".join(f"  {plain(line)}" for line in text.strip().splitlines()[-_LAST_LINES:])
