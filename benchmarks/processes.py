"""Child processes on the data side's core, which never outlive the benchmark."""

import os
import re
import select
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

REPO_ROOT = Path(__file__).resolve().parent.parent
START_TIMEOUT_S = 90
STOP_TIMEOUT_S = 10
TCP_LISTEN = "0A"


@contextmanager
def run_module(
    arguments: Sequence[object],
    cores: Sequence[int],
    namespace: str | None = None,
    environment: Mapping[str, str] | None = None,
) -> Iterator[psutil.Popen]:
    """Run `python -m ARGUMENTS`. Each wrapper execs the next, so the pid is Python's."""
    command = ["ip", "netns", "exec", namespace] if namespace else []
    command += [
        "setpriv",
        "--pdeathsig",
        "KILL",
        "taskset",
        "--cpu-list",
        ",".join(map(str, cores)),
    ]
    command += [sys.executable, "-m", *map(str, arguments)]
    with psutil.Popen(
        command,
        cwd=REPO_ROOT,
        env={**os.environ, **(environment or {})},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,  # Ctrl-C goes to the trainer alone, which closes things in order.
    ) as process:
        try:
            yield process
        finally:
            _stop(process)


def family_of(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]


def kill_all(processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):  # The process has ended by itself.
            process.kill()


def _stop(process: psutil.Popen) -> None:
    if process.poll() is None:
        family = family_of(process)
        process.terminate()
        psutil.wait_procs([process], timeout=STOP_TIMEOUT_S)
        kill_all(family)


def read_ready_line(process: psutil.Popen, pattern: str) -> str:
    """Return the first group of `pattern`, which the process's first line must match."""
    readable, _, _ = select.select([process.stdout], [], [], START_TIMEOUT_S)
    line = process.stdout.readline() if readable else ""
    if match := re.match(pattern, line):
        return match[1]
    raise RuntimeError(f"{' '.join(process.args)} did not start: its first line was {line!r}")


def wait_for_listening_port(process: psutil.Popen) -> int:
    """Find the port of a server that does not print it, in whichever namespace it runs."""
    proc = Path("/proc", str(process.pid))
    deadline = time.monotonic() + START_TIMEOUT_S
    while process.poll() is None and time.monotonic() < deadline:
        descriptors = set(_descriptors(proc))
        for line in (proc / "net/tcp").read_text().splitlines()[1:]:
            _, address, _, state, *_, inode = line.split()[:10]
            if state == TCP_LISTEN and f"socket:[{inode}]" in descriptors:
                return int(address.split(":")[1], 16)
        time.sleep(0.1)
    raise RuntimeError(f"{' '.join(process.args)} did not start listening")


def _descriptors(proc: Path) -> Iterator[str]:
    for link in (proc / "fd").iterdir():
        with suppress(FileNotFoundError):  # The descriptor was closed after the listing.
            yield os.readlink(link)
