"""The launcher that a job runs, under SLURM or Ray."""

import os
import re
import subprocess
import sys
from collections.abc import Sequence
from typing import IO

from rpcloader.system.python_path import python_path
from rpcloader.system.text import plain

_LAST_LINES = 12
_TAIL_BYTES = 8192


def python_environment() -> dict[str, str]:
    """For a Python that should find whatever this one finds, and not be under `rpcloader run`."""
    dropped = ("RPCLOADER_RUN", "RPCLOADER_RUN_OUTERMOST")
    kept = {name: value for name, value in os.environ.items() if name not in dropped}
    return kept | {"PYTHONPATH": python_path()}


def start_launcher(
    flags: Sequence[str], log: IO[bytes] | None = None
) -> tuple["subprocess.Popen[bytes]", int | None]:
    """Returns it with its port, or with None if it has failed. It ends when this process does."""
    read_end, write_end = os.pipe()
    command = [sys.executable, "-m", "rpcloader.launch", "--port=0", *flags]
    with open(read_end) as pipe:
        try:
            process = subprocess.Popen(
                [*command, f"--owner={os.getpid()}", f"--ready-fd={write_end}"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[write_end],
                env=python_environment(),
            )
        finally:
            os.close(write_end)
        ready = re.match(r"rpcloader listening on \S+:([0-9]+)", pipe.readline())
    return process, int(ready[1]) if ready else None


def last_lines(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
    return quoted_end(log.read().decode(errors="replace"))


def quoted_end(text: str) -> str:
    """Its last lines, indented to stand under a message."""
    return "\n".join(f"  {plain(line)}" for line in text.strip().splitlines()[-_LAST_LINES:])
