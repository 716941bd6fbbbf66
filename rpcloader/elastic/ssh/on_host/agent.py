"""`python -m ...agent FOLDER UV`: prepares a host, and runs its launcher while that is wanted.

The agent locks whatever it uses, and the system frees those locks when it dies. So runs can share a
host, and hosts can share a home folder.
"""

import contextlib
import fcntl
import hashlib
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import IO, NamedTuple

from rpcloader.elastic.ssh.on_host.channel import AgentError, Lifeline, send
from rpcloader.elastic.ssh.on_host.environment import HostEnvironment
from rpcloader.system.launcher_process import LauncherProcess, Listening
from rpcloader.system.text import last_lines, quoted_end

# A launcher takes up to 4 s to hand its work back.
_STOP_WAIT_S = 6.0
_VIEW = [sys.executable, "-E", "-S", "-m", f"{__package__}.view"]


class Synced(NamedTuple):
    """A file or folder of the trainer's."""

    # The path on the trainer, with symbolic links resolved.
    source: str
    is_folder: bool
    # Each path at which a dataset may look for the copy. A path may start with ~.
    places: list[str]


class Instructions(NamedTuple):
    """All that the agent is told."""

    name: str
    key: str
    launcher_flags: list[str]
    requirements: dict[str, str]
    synced: list[Synced]
    # The trainer's working folder.
    folder: str
    silence_s: float
    # Whether the launcher outlives the connection.
    stays: bool
    # A digest of the synced files, for a launcher that stays. A later start compares it.
    data_version: str = ""


class Agent:
    """Takes a host through its steps: the environment, the data, the launcher."""

    def __init__(self, root: Path, uv: str, cleanup: contextlib.ExitStack) -> None:
        self._root, self._uv, self._cleanup = root, uv, cleanup
        self._lifeline = Lifeline()
        send("hello")
        self._told = Instructions(*self._lifeline.receive())
        self._lifeline.silence_s = self._told.silence_s
        self._synced = [Synced(*each) for each in self._told.synced]
        self._run = root / "runs" / f"{socket.gethostname()}.{self._told.name}"

    def serve(self) -> None:
        record = _lock(self._run / "record", wait=False)
        if record is None:
            self._report_running_launcher()
            return
        self._cleanup.enter_context(record)
        self._cleanup.callback(shutil.rmtree, self._run, ignore_errors=True)
        _rewrite(record, os.getpid(), "it is being prepared")
        has_namespace = bool(self._synced) and self._check_view()
        python = [self._prepare_python()]
        if copies := self._receive_data():
            python = self._show(copies, has_namespace) + python
        log = self._cleanup.enter_context((self._run / "log").open("w+b"))
        # By default the launcher listens only at the host's address that ssh has reached.
        reached = os.environ.get("SSH_CONNECTION", "- - 0.0.0.0").split()[2]
        flags = [f"--host={reached}", *self._told.launcher_flags]
        launcher = LauncherProcess(flags, log, python, self._told.key.encode())
        self._cleanup.callback(launcher.stop, signal.SIGTERM, _STOP_WAIT_S)
        listening = launcher.wait_until_listening()
        if listening is None:
            launcher.process.wait()
            raise AgentError(f"its launcher did not start:\n{last_lines(log)}")
        answer = [listening, listening.host in ("", reached)]
        summary = f"port {listening.port}, log {log.name}"
        details = [self._key_digest(), self._told.data_version, answer]
        _rewrite(record, os.getpid(), summary, json.dumps(details))
        if self._told.stays:
            self._lifeline.cut()
        send("listening", answer)
        if self._told.stays:
            with open(os.devnull, "r+b") as nowhere:
                for descriptor in range(3):
                    os.dup2(nowhere.fileno(), descriptor)
        launcher.process.wait()
        if self._told.stays:
            self._cleanup.pop_all()  # Nobody is listening, so the log has to stay.
        raise AgentError(f"its launcher has ended. Its log ends with:\n{last_lines(log)}")

    def _key_digest(self) -> str:
        return hashlib.sha256(self._told.key.encode()).hexdigest()[:12]

    def _report_running_launcher(self) -> None:
        lines = (self._run / "record").read_text().splitlines()
        if len(lines) < 3:
            raise AgentError(f"another command is starting {self._told.name} there")
        key_digest, data_version, (listening, is_at_ssh_address) = json.loads(lines[2])
        if key_digest != self._key_digest():
            raise AgentError(f"{self._told.name} is running there with another key; stop it first")
        if self._synced and data_version != self._told.data_version:
            raise AgentError(f"{self._told.name} is running there with other data; stop it first")
        send("warn", f"{self._told.name} is running already; stop it to change its flags")
        send("listening", [Listening(*listening), is_at_ssh_address])

    def _prepare_python(self) -> str:
        if not self._uv:
            return sys.executable
        environment = HostEnvironment(self._root, self._uv, self._told.requirements)
        with _waited_for(environment.folder / "lock", "installing packages"):
            missing = environment.prepare()
        if missing:
            names = ", ".join(self._told.requirements[name] for name in missing)
            send(
                "warn",
                f"can't install {names}, which matters only if the dataset needs that. Of the "
                f"first, uv says:\n{quoted_end(next(iter(missing.values())))}",
            )
        return environment.python

    def _places(self) -> list[tuple[Path, Synced]]:
        pairs = ((place, each) for each in self._synced for place in each.places)
        return [(Path(place).expanduser(), each) for place, each in pairs]

    def _needed(self) -> list[Path]:
        """Returns the paths that the launcher can't do without."""
        paths = (self._root, Path(sys.executable), Path(sys.base_prefix))
        return [form for path in paths for form in (path, path.resolve())]

    def _check_view(self) -> bool:
        """Returns whether copies can be mounted at their paths. Raises if links are unsafe too."""
        for (place, each), needed in itertools.product(self._places(), self._needed()):
            if needed.is_relative_to(place.resolve()):
                raise AgentError(
                    f"a copy of {each.source} would hide {needed}, which the launcher needs there. "
                    "Sync the folders inside it instead."
                )
        trial = subprocess.run(_VIEW, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if trial.returncode == 0:
            return True
        cause = f"it allows no private mount namespace ({trial.stderr.strip()})"
        # A worker enters the trainer's working folder if the host has one of that name.
        for path in (*(place for place, _ in self._places()), Path(self._told.folder)):
            if os.path.lexists(path):
                raise AgentError(
                    f"{cause}, and has its own {path}, which the dataset would use in place of the "
                    "copy. Allow unprivileged user namespaces there, or put the data at the same "
                    "path yourself and leave out --sync."
                )
        send("warn", f"{cause}, so only relative paths lead to the synced data there")
        return False

    def _receive_data(self) -> dict[str, Path]:
        """Returns each source's copy, once all are complete."""
        if not self._synced:
            return {}
        destinations, copies = [], {}
        with contextlib.ExitStack() as copying:
            # All agents lock in one order, so that no two wait for each other.
            for each in sorted(self._synced):
                name = hashlib.sha256(json.dumps(each[:2]).encode()).hexdigest()[:16]
                folder = self._root / "data" / name
                copying.enter_context(_waited_for(folder / "lock", f"copying {each.source}"))
                (folder / "source").write_bytes(os.fsencode(each.source))
                own = self._claim_copy(folder)
                # Unchanged files become hard links to those of a copy that is in use.
                other = next((str(path) for path in sorted(folder.glob("?")) if path != own), "")
                destinations.append([each.source, each.is_folder, str(own), other])
                copies[each.source] = own if each.is_folder else own / Path(each.source).name
            send("copy", [destinations, shutil.disk_usage(self._root).free])
            self._lifeline.receive()
        return copies

    def _claim_copy(self, folder: Path) -> Path:
        """Locks the first copy that no launcher uses, so that no launcher's data ever changes."""
        for number in itertools.count():
            if lock := _lock(folder / f"{number}.lock", wait=False):
                self._cleanup.enter_context(lock)
                break
        (folder / str(number)).mkdir(exist_ok=True)
        return folder / str(number)

    def _show(self, copies: dict[str, Path], has_namespace: bool) -> list[str]:
        """Returns what to put before the launcher's command."""
        shown = {str(place): str(copies[each.source]) for place, each in self._places()}
        if has_namespace:
            needed = list(map(str, self._needed()))
            plan = {"copies": shown, "folder": self._told.folder, "needed": needed}
            return [*_VIEW, json.dumps(plan)]
        # Without a namespace, the launcher runs in a small tree like the trainer's, with links to
        # the copies.
        tree = self._run / "tree"
        shutil.rmtree(tree, ignore_errors=True)
        for place, copy in sorted(shown.items()):
            link = Path(f"{tree}{place}")
            if not link.exists():  # A path that exists is inside another copy.
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(copy)
        (folder := Path(f"{tree}{self._told.folder}")).mkdir(parents=True, exist_ok=True)
        return ["/bin/sh", "-c", 'cd "$0" && exec "$@"', str(folder)]


def _lock(path: Path, wait: bool) -> IO[str] | None:
    """Returns the open file, which holds the lock, or None if another process has the lock."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("a")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        file.close()
        return None
    return file


def _waited_for(path: Path, activity: str) -> IO[str]:
    if not (file := _lock(path, wait=False)):
        send("say", f"waiting for another run, or a host with the same home, to finish {activity}")
        file = _lock(path, wait=True)
    assert file
    return file


def _rewrite(record: IO[str], *lines: object) -> None:
    """host.sh reads the first two lines: the process to signal, and what to show."""
    record.truncate(0)
    print(*lines, sep="\n", file=record, flush=True)


def _exit_once(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second signal would stop the cleanup.
    sys.exit("it was told to stop")


def main(root: Path, uv: str) -> None:
    signal.signal(signal.SIGTERM, _exit_once)
    try:
        with contextlib.ExitStack() as cleanup:
            Agent(root, uv, cleanup).serve()
    except (AgentError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
