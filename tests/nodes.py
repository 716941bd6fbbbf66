"""Real launchers for tests, and ways to wait on them."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from rpcloader.net import messages, sockets
from rpcloader.net.addresses import parse_workers
from rpcloader.net.dialer import Dialer
from rpcloader.net.keys import key_path, load_key
from rpcloader.net.pool_options import PoolOptions
from tests import preloaded

ROOT = Path(__file__).parents[1]
# Added to the runner's own path, on which `make test-gpu` has put rpcloader and its packages.
_PATH = [str(preloaded.FOLDER), *filter(None, [os.environ.get("PYTHONPATH")])]
PRELOADING = {} if preloaded.ALL_FRESH else {"PYTHONPATH": os.pathsep.join(_PATH)}


def wait_until(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout_s} s: {condition}"
        time.sleep(0.02)
    return result


def parse_address(text):
    [address] = parse_workers(text).addresses
    return address


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def local_nodes(but=frozenset()):
    """The launchers that this process's pools have started, apart from those pids."""
    found, own = set(), os.getpid()
    for pid in set(psutil.pids()) - but:
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            if process.ppid() == own and f"--owner={own}" in process.cmdline():
                found.add(process)
    return found


def end_warm_starts():
    """Skips the minute for which this process keeps connections and imports for another loader."""
    if warm_start := sys.modules.get("rpcloader.trainer.client.warm_start"):
        warm_start.release_all()


@contextlib.contextmanager
def dialed(address, role="observer", key_file=None, data_port=True, **options):
    """A raw, authenticated connection to a node."""
    context = sockets.new_context()
    try:
        options = PoolOptions(key_path(key_file), **options)
        dialer = Dialer(context, load_key(key_file), options, threading.Event())
        connection = dialer.dial(parse_address(address), role, data_port)
        try:
            yield connection
        finally:
            connection.close()
    finally:
        context.term()


def send(connection, *mail):
    connection.control.send(messages.encode_frames(mail)[0])


def receive(connection, kind):
    while True:
        assert connection.control.poll(30_000), f"no {kind.__name__} came"
        for message in messages.decode_for_trainer(connection.control.recv()):
            if isinstance(message, kind):
                return message


class Launcher:
    """Runs in an empty folder, so it has the tests' code only if that is sent to it.

    Its processes find its name in $NODE_NAME. Its fork server is preloaded unless it is `fresh`.
    """

    def __init__(
        self, *flags, workers=2, port=0, name="node", env=None, descriptors=None, fresh=False
    ):
        fresh = fresh or preloaded.ALL_FRESH
        self._folder = tempfile.TemporaryDirectory(prefix="rpcloader-node-")
        self.folder = Path(self._folder.name)
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        command = [sys.executable, "-m", "rpcloader.launch", f"--port={port}"]
        if descriptors:
            command = ["sh", "-c", f'ulimit -n {descriptors} && exec "$@"', "sh", *command]
        if not fresh:
            command = ["launcher", *command]
            env = PRELOADING | (env or {})
        self.process = (subprocess.Popen if fresh else preloaded.PreloadedProcess)(
            [*command, f"--workers={workers}", *map(str, flags)],
            cwd=self.folder,
            env={**os.environ, "NODE_NAME": name, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        self.name, self.pid = name, self.process.pid
        self.ready_line = self.process.stdout.readline()
        ready = re.match(r"rpcloader listening on (\S+:(\d+)) \(data port (\d+)", self.ready_line)
        assert ready, self.log()
        self.address, self.port, self.data_port = ready[1], int(ready[2]), int(ready[3])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def forget_log(self):
        self._log.truncate(0)

    def status(self):
        with dialed(self.address, data_port=False) as connection:
            send(connection, messages.AskStatus())
            return receive(connection, messages.Status)

    def warm(self):
        """Waits until torch is imported there."""
        wait_until(lambda: self.status().libraries, 90)
        return self

    def descendants(self):
        return [p for p in psutil.Process(self.pid).children(recursive=True) if is_running(p)]

    def wait_until_unused(self):
        """Only the fork server is left, and no trainer."""
        wait_until(lambda: not self.status().trainers and len(self.descendants()) == 1)

    def signal(self, number):
        self.process.send_signal(number)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.signal(signal.SIGCONT)
        self.signal(signal.SIGINT)
        try:
            self.process.wait(10)
        finally:
            self.kill()
            log = self.log()
            self.process.stdout.close()
            self._log.close()
            self._folder.cleanup()
        assert "Traceback" not in log, log
