"""Commands and processes on the hosts of slurm-sandbox."""

import contextlib
import os
import re
import signal
import subprocess
import time
from pathlib import Path

from tests.nodes import ROOT

HOSTS = ("login", "gpu1", "cpu1", "cpu2")
# Pools that size themselves go by a tenth of their usual times.
TIME_SCALE = 0.1


def wait_for(condition, timeout_s=60):
    """Polls less often than `wait_until`, because most of these conditions start a process."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout_s} s: {condition}"
        time.sleep(0.2)
    return result


def manual_block(word, page="pools.md"):
    """The example on that page of docs/ that has this word."""
    blocks = re.findall(r"```py\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    return next(block for block in blocks if word in block)


class Background:
    def __init__(self, command, log, **options):
        self._log = log
        with log.open("w") as output:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                **options,
            )

    def output(self):
        return self._log.read_text()

    def wait_for_output(self, pattern):
        wait_for(lambda: not self.is_running() or re.search(pattern, self.output()))
        found = re.search(pattern, self.output())
        assert found, self.output()
        return found

    def is_running(self):
        return self._process.poll() is None

    def wait(self):
        return self._process.wait(60)

    def kill(self):
        if self.is_running():
            # on-node passes no signal on.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


class Sandbox:
    """One test's view of the sandbox: commands run in its folder and with its environment."""

    def __init__(self, root: Path, folder: Path, env: dict[str, str]):
        self.root, self.folder, self.env = root, folder, env
        self._started = []

    def _on(self, host, command):
        return [self.root / "bin/on-node", host, *map(str, command)]

    def attempt(self, host, *command, stdin="", env=None):
        return subprocess.run(
            self._on(host, command),
            input=stdin,
            cwd=self.folder,
            env=self.env | (env or {}),
            capture_output=True,
            text=True,
            timeout=60,
        )

    def run(self, host, *command, **options):
        result = self.attempt(host, *command, **options)
        assert result.returncode == 0, f"{command} failed on {host}: {result.stderr}"
        return result.stdout.strip()

    def start(self, host, *command, env=None):
        log = self.folder / f"{len(self._started)}-{host}-{Path(command[0]).name}.out"
        options = {"cwd": self.folder, "env": self.env | (env or {})}
        self._started.append(Background(self._on(host, command), log, **options))
        return self._started[-1]

    def processes(self, host):
        """Command lines by process id, as that host numbers them."""
        listing = self.run(host, "ps", "-eww", "-o", "pid=,stat=,args=")
        rows = (line.split(maxsplit=2) for line in listing.splitlines())
        return {
            int(pid): command
            for pid, state, command in rows
            if not state.startswith("Z") and not command.startswith("ps -eww")
        }

    def pids(self, host, module):
        return {pid for pid, line in self.processes(host).items() if f" -m {module}" in line}

    def launchers(self, host):
        return self.pids(host, "rpcloader.launch")

    def all_processes(self):
        return {(host, *process) for host in HOSTS for process in self.processes(host).items()}

    def close(self):
        for process in reversed(self._started):
            process.kill()
