"""A node on this machine, started and stopped for the user."""

import os
import re
import signal
import subprocess
import sys
import threading

from rpcloader.errors import NodeUnavailableError
from rpcloader.net.addresses import Address, parse_address
from rpcloader.net.pool_options import PoolOptions
from rpcloader.system.python_path import python_path

_EXIT_WAIT_S = 1.0
# Runs the rest of its command line at the lowest priority, in a new process group. A new session
# would not do, because Linux may share the CPUs evenly between sessions, whatever their priorities.
_YIELDING = "import os, sys; os.setpgid(0, 0); os.nice(19); os.execv(sys.argv[1], sys.argv[1:])"


class LocalNode:
    """A launcher as a child process. A dial thread starts it, and the I/O thread stops it."""

    def __init__(self, workers: int | None, options: PoolOptions) -> None:
        self._workers, self._options = workers, options
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._stopped = False
        self.address: Address | None = None
        # Whether the node gets only the CPU time that the trainer leaves. Set this before a start.
        self.yields = False

    def running_at(self) -> Address:
        """Starts the node, or starts it again if it has died."""
        with self._lock:
            if self._stopped:
                raise NodeUnavailableError("the pool was closed")
            if self._process and self._process.poll() is None and self.address:
                return self.address
            read_end, write_end = os.pipe()
            try:
                self._process = self._spawn(write_end)
            except BaseException:
                os.close(read_end)
                raise
            finally:
                os.close(write_end)
        with open(read_end) as pipe:
            ready = re.match(r"rpcloader listening on (\S+)", pipe.readline())
        if not ready:
            raise NodeUnavailableError("it did not start; its error is on stderr")
        self.address = parse_address(ready[1])
        return self.address

    def _spawn(self, ready_fd: int) -> "subprocess.Popen[bytes]":
        options = self._options
        command = [sys.executable, "-m", "rpcloader.launch", "--port=0", "--log-level=ERROR"]
        command += [f"--owner={os.getpid()}", f"--ready-fd={ready_fd}"]
        command += [f"--key-file={options.key_file}"]
        command += [f"--max-message-bytes={int(min(options.max_message_bytes, 1 << 50))}"]
        if self._workers:
            command.append(f"--workers={self._workers}")
        if self.yields:
            command = [sys.executable, "-S", "-c", _YIELDING, *command]
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            pass_fds=[ready_fd],
            env={**os.environ, "PYTHONPATH": python_path()},
            # Ctrl-C is for the trainer, which may catch it and go on.
            start_new_session=not self.yields,
        )

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            process, self._process = self._process, None
        if process is None:
            return
        process.send_signal(signal.SIGINT if self.address else signal.SIGKILL)
        try:
            process.wait(_EXIT_WAIT_S)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
