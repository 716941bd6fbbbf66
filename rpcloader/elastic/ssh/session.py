"""One attempt to make a node of a host, and the connection that then keeps its launcher alive."""

import contextlib
import functools
import hashlib
import json
import os
import random
import re
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from rpcloader.elastic.pace import Pace
from rpcloader.elastic.provider import PassingError, ProviderError
from rpcloader.elastic.ssh import commands, packages
from rpcloader.elastic.ssh.on_host.agent import Instructions, Synced
from rpcloader.elastic.ssh.on_host.channel import MARK
from rpcloader.net.addresses import Address, Login
from rpcloader.net.handshake import PYTHON_VERSION
from rpcloader.net.keys import load_key
from rpcloader.system.launcher_process import PACKAGE, Listening
from rpcloader.system.text import byte_size, last_lines, plain

_SSH_FAILED = 255
# rsync's exit codes for a socket's error, a broken stream and a timeout, and ssh's own code.
_RSYNC_LOST_CONNECTION = (10, 12, 30, _SSH_FAILED)
# Code 24 means that files were deleted here during the copy, which is no failure.
_RSYNC_DONE = (0, 24)
_DATA_FLAGS = [
    *("--times", "--modify-window=-1", "--delete", "--chmod=Du+rwx"),
    # A link that leads out of the folder would lead nowhere on the host.
    *("--links", "--copy-unsafe-links"),
]
_BLOCK_BYTES = 4096
_PORT_WAIT_S = 3.0
_TUNNEL_WAIT_S = 30.0
CLOSE_WAIT_S = 8.0


def instructions(
    name: str,
    key_file: str | None,
    launcher_flags: Sequence[str],
    sync: Sequence[str],
    pace: Pace,
    stays: bool,
) -> Instructions:
    """Leaves out the requirements, which a session adds unless the user has named a Python."""
    places: dict[str, list[str]] = {}
    for path in sync:
        source = os.path.realpath(path)
        places.setdefault(source, [source]).append(path)
        # A dataset may expand ~ on the node, where it is another folder.
        if Path.home() in Path(path).parents:
            places[source].append(f"~/{Path(path).relative_to(Path.home())}")
    synced = [Synced(source, os.path.isdir(source), each) for source, each in places.items()]
    key = load_key(key_file).path.read_text()
    flags = list(launcher_flags)
    return Instructions(name, key, flags, {}, synced, os.getcwd(), pace.silence_s, stays)


class HostSession:
    """The processes on this machine that serve one host. `close` may come from any thread.

    Its methods raise ProviderError, or PassingError where only the connection has failed. If this
    process dies, ssh's standard input closes, and that ends everything on the host.
    """

    def __init__(self, login: Login, pace: Pace, say: Callable[[str, bool], None]) -> None:
        """`say` takes a line about the progress, and whether it is a warning."""
        self._login, self._pace, self._say = login, pace, say
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._processes: dict[subprocess.Popen[str], IO[bytes]] = {}
        self._ssh: subprocess.Popen[str] | None = None
        self._tunnel: subprocess.Popen[str] | None = None
        self._has_connected = self._has_agent = False

    def start(self, told: Instructions, python: str) -> Address:
        """Returns once the launcher listens. A pool's launcher is then reachable from here."""
        settings = self._ssh_settings()
        # Behind a jump host, the host's name or address may mean another machine to this one.
        is_behind_proxy = not told.stays and bool({"proxyjump", "proxycommand"} & settings.keys())
        if is_behind_proxy:
            told = told._replace(launcher_flags=["--host=127.0.0.1", *told.launcher_flags])
        if not python:
            requirements, local = packages.installed_packages()
            told = told._replace(requirements=requirements)
            if local:
                self._say(
                    f"can't install {', '.join(local)}, which came from files on this machine. "
                    "That matters only if the dataset needs it.",
                    True,
                )
        self._open("serve", _code_hash(bool(python)), PYTHON_VERSION, python)
        code = f"{self._expect('folder')}/code/{_code_hash(bool(python))}"
        self._has_connected = True
        # The folder is named after its content, and rsync gives a file its name only when whole.
        flags = ["--ignore-existing", "--copy-links", "--compress", "--exclude=__pycache__"]
        list(self._rsync(flags, [str(PACKAGE), *_uv_to_send(bool(python))], code))
        self._send("")
        self._expect("hello")
        self._has_agent = True
        self._send(json.dumps(told))
        threading.Thread(target=self._beat, daemon=True).start()
        fields, is_at_ssh_address = self._expect("listening")
        listening = Listening(*fields)
        host = settings.get("hostname", self._login.host) if is_at_ssh_address else listening.host
        ports = listening.port, listening.data_port
        if told.stays or (not is_behind_proxy and all(_answers(host, port) for port in ports)):
            return Address(host, listening.port)
        return self._open_tunnel(listening)

    def wait(self) -> None:
        """Raises once the launcher or the connection has ended."""
        self._expect("")

    def call(self, *words: str) -> None:
        """Runs one of host.sh's other functions to its end."""
        self._open(*words)
        self._send("exit")
        try:
            self.wait()
        except ProviderError:
            if self._ssh is None or self._ssh.returncode:
                raise

    def interrupt(self) -> None:
        """Tells everything to end, and doesn't wait."""
        with self._lock:
            self._closed.set()
            processes = list(self._processes)
        for process in processes:
            # The agent is left to stop its launcher, and ssh then ends by itself.
            if process is not self._ssh or not self._has_agent:
                process.terminate()
            with contextlib.suppress(BrokenPipeError):
                assert process.stdin
                process.stdin.close()

    def close(self, wait_s: float = CLOSE_WAIT_S) -> None:
        self.interrupt()
        for process in list(self._processes):
            try:
                process.wait(wait_s)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def _spawn(self, command: list[str]) -> "subprocess.Popen[str]":
        with self._lock:
            if self._closed.is_set():
                raise PassingError("it was released")
            errors = tempfile.TemporaryFile()  # noqa: SIM115
            try:
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    text=True,
                    errors="surrogateescape",
                )
            except OSError as error:
                errors.close()
                raise ProviderError(f"can't run {command[0]}: {error.strerror}") from error
            self._processes[process] = errors
        return process

    def _words_of(self, process: "subprocess.Popen[str]") -> str:
        """Waits for the process to end, and returns the end of its stderr."""
        process.wait()
        return last_lines(self._processes[process]) or f"  exit code {process.returncode}"

    def _ssh_settings(self) -> dict[str, str]:
        """Returns the settings that ssh's own config gives this host."""
        process = self._spawn(commands.ssh(self._login, "-G"))
        assert process.stdout
        settings = dict(line.rstrip("\n").partition(" ")[::2] for line in process.stdout)
        if process.wait():
            raise ProviderError(f"ssh failed:\n{self._words_of(process)}")
        return settings

    def _open(self, *words: str) -> None:
        self._ssh = self._spawn(commands.ssh(self._login))
        self._send(commands.script_that_calls(*words).rstrip("\n"))

    def _send(self, line: str) -> None:
        assert self._ssh and self._ssh.stdin
        # If ssh has ended or been closed, whoever reads its output reports that.
        with contextlib.suppress(BrokenPipeError, ValueError):
            self._ssh.stdin.write(f"{line}\n")
            self._ssh.stdin.flush()

    def _beat(self) -> None:
        """Sends heartbeats, without which the agent would never learn that this machine is lost."""
        assert self._ssh
        while not self._closed.wait(self._pace.beat_s):
            self._send("")
            if self._tunnel and self._tunnel.poll() is not None:
                self.interrupt()

    def _expect(self, wanted: str) -> Any:
        """Carries out the host's requests until it sends a message of this kind."""
        assert self._ssh and self._ssh.stdout
        for line in self._ssh.stdout:
            if not line.startswith(f"{MARK} "):
                continue
            _, kind, text = line.rstrip("\n").split(" ", 2)
            # host.sh sends bare text.
            content = json.loads(text) if self._has_agent else text
            if kind == wanted:
                return content
            if kind == "copy":
                self._copy(*content)
                self._send(json.dumps("copied"))
            else:
                self._say("\n".join(map(plain, content.split("\n"))), kind == "warn")
        words = self._words_of(self._ssh)
        if self._tunnel and self._closed.is_set():
            raise PassingError(f"its tunnel has ended:\n{self._words_of(self._tunnel)}")
        if self._ssh.returncode != _SSH_FAILED:
            raise ProviderError(words.strip())
        if self._has_connected:
            raise PassingError(f"the connection was lost:\n{words}")
        raise ProviderError(f"ssh can't log in, which it must without asking anything:\n{words}")

    def _rsync(self, flags: list[str], sources: list[str], destination: str) -> Iterator[str]:
        """Runs rsync, and yields the lines of its output."""
        process = self._spawn(commands.rsync(self._login, flags, sources, destination))
        assert process.stdout
        yield from process.stdout
        if process.wait() not in _RSYNC_DONE:
            kind = PassingError if process.returncode in _RSYNC_LOST_CONNECTION else ProviderError
            raise kind(f"rsync can't copy {plain(sources[0])}:\n{self._words_of(process)}")

    def _copy(self, destinations: list[tuple[str, bool, str, str]], free_bytes: int) -> None:
        plans, needed_bytes = [], 0
        for source, is_folder, destination, other_copy in destinations:
            flags = [*_DATA_FLAGS, "--no-human-readable", f"--partial-dir={destination}.partial"]
            flags += [f"--link-dest={other_copy}"] if other_copy else []
            sources = [os.path.join(source, "") if is_folder else source]
            trial = "".join(self._rsync([*flags, "--dry-run", "--stats"], sources, destination))
            size = _figure(trial, "Total transferred file size")
            needed_bytes += size + _BLOCK_BYTES * _figure(trial, "regular files transferred")
            plans.append((source, size, flags, sources, destination))
        if needed_bytes > free_bytes:
            raise ProviderError(
                f"the data needs {byte_size(needed_bytes)} more there, and only "
                f"{byte_size(free_bytes)} are free. Make room, as with `rpcloader ssh clean "
                f"{self._login}`, or point $XDG_CACHE_HOME at a larger disk there."
            )
        for source, size, flags, sources, destination in plans:
            what = f"{byte_size(size)} of {plain(source)}"
            if size:
                self._say(f"copying {what}", False)
            began_at = said_at = time.monotonic()
            for line in self._rsync([*flags, "--info=progress2"], sources, destination):
                done, now = re.match(r" *([0-9]+) +[0-9]+%", line), time.monotonic()
                pause_s = max(self._pace.busy_poll_s, (now - began_at) / 5)
                if done and size and now > said_at + pause_s:
                    said_at = now
                    self._say(f"copied {min(1, int(done[1]) / size):.0%} of {what}", False)

    def _open_tunnel(self, listening: Listening) -> Address:
        # The tunnel must keep both ports' numbers, as the node announces its data port. So it gets
        # a loopback address of its own, which is drawn without the user's global generator.
        own = "127." + ".".join(str(random.SystemRandom().randint(1, 254)) for _ in range(3))
        flags = []
        for port in (listening.port, listening.data_port):
            flags += ["-L", f"{own}:{port}:{Address(listening.host or '127.0.0.1', port)}"]
        # `cat` ends with its standard input, and so with this process.
        tunnel = self._spawn(commands.ssh(self._login, *flags, run="cat"))
        deadline = time.monotonic() + _TUNNEL_WAIT_S
        while not _answers(own, listening.port):
            if tunnel.poll() is not None or time.monotonic() > deadline:
                tunnel.terminate()
                raise PassingError(f"ssh can't open a tunnel:\n{self._words_of(tunnel)}")
            time.sleep(0.1)
        if not _answers(own, listening.port, greets=True):
            tunnel.terminate()
            raise ProviderError(
                "its ports are closed, and ssh can't forward them. Allow AllowTcpForwarding in its "
                f"sshd_config, or open two ports and name them in the launcher flags:\n"
                f"{self._words_of(tunnel)}"
            )
        self._tunnel = tunnel
        self._say("its ports can't be reached directly, so batches go through ssh", False)
        return Address(own, listening.port)


def _answers(host: str, port: int, greets: bool = False) -> bool:
    """With `greets`, the port must also send something, as a launcher's control port does."""
    try:
        with socket.create_connection((host, port), _PORT_WAIT_S) as connection:
            connection.settimeout(_TUNNEL_WAIT_S)
            return not greets or bool(connection.recv(1))
    except OSError:
        return False


def _uv_to_send(has_python: bool) -> list[str]:
    uv = None if has_python else packages.find_uv()
    return [uv] if uv else []


@functools.cache
def _code_hash(has_python: bool) -> str:
    digest = hashlib.sha256()
    for path in sorted(PACKAGE.rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts:
            digest.update(os.fsencode(path.relative_to(PACKAGE)) + b"\0" + path.read_bytes())
    for uv in _uv_to_send(has_python):
        digest.update(f"uv of {os.path.getsize(uv)} bytes".encode())
    return digest.hexdigest()[:16]


def _figure(statistics: str, name: str) -> int:
    found = re.search(rf"{name}: ([0-9]+)", statistics)
    if found is None:
        raise ProviderError(f"rsync's statistics lack {name!r}; rsync 3.1.3 or later is needed")
    return int(found[1])
