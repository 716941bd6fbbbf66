"""A node on this machine, started and stopped for the user."""

import signal
import sys
import threading

from rpcloader.errors import NodeUnavailableError
from rpcloader.net.addresses import Address
from rpcloader.net.pool_options import PoolOptions
from rpcloader.system.launcher_process import LauncherProcess

_EXIT_WAIT_S = 1.0
# Runs the rest of its command line at the lowest priority, in a new process group. A new session
# would not do, because Linux may share the CPUs evenly between sessions, whatever their priorities.
_YIELDING = "import os, sys; os.setpgid(0, 0); os.nice(19); os.execv(sys.argv[1], sys.argv[1:])"


class LocalNode:
    """A launcher as a child process. A dial thread starts it, and the I/O thread stops it."""

    def __init__(self, workers: int | None, options: PoolOptions, yields: bool = False) -> None:
        """With `yields`, the node gets only the CPU time that the trainer leaves."""
        self._workers, self._options, self._yields = workers, options, yields
        self._lock = threading.Lock()
        self._launcher: LauncherProcess | None = None
        self._stopped = False
        self.address: Address | None = None

    def running_at(self) -> Address:
        """Starts the node, or starts it again if it has died."""
        with self._lock:
            if self._stopped:
                raise NodeUnavailableError("the pool was closed")
            if self._launcher and self._launcher.process.poll() is None and self.address:
                return self.address
            launcher = self._launcher = self._start()
        listening = launcher.wait_until_listening()
        if listening is None:
            raise NodeUnavailableError("it did not start; its error is on stderr")
        self.address = Address(listening.host, listening.port)
        return self.address

    def _start(self) -> LauncherProcess:
        flags = ["--log-level=ERROR", f"--key-file={self._options.key_file}"]
        flags.append(f"--max-message-bytes={int(min(self._options.max_message_bytes, 1 << 50))}")
        if self._workers:
            flags.append(f"--workers={self._workers}")
        python = [sys.executable]
        if self._yields:
            python += ["-S", "-c", _YIELDING, sys.executable]
        # Ctrl-C must reach only the trainer, which may catch it and go on.
        return LauncherProcess(flags, python=python, new_session=not self._yields)

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            launcher, self._launcher = self._launcher, None
        if launcher:
            launcher.stop(signal.SIGINT if self.address else signal.SIGKILL, _EXIT_WAIT_S)
