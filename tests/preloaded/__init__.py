"""Starts scripts and launchers as forks of one Python that has imported torch, which takes seconds.

All such forks have one hash seed, the same addresses, and the server's command line and environment
in /proc. A test that compares two processes, or is about how one starts, takes a fresh one.
With TEST_FRESH_PROCESSES=1 in the environment, every test does.
"""

import atexit
import ctypes
import functools
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from rpcloader.node.supervisor.children import fork_server_environment

FOLDER = Path(__file__).parent
ALL_FRESH = os.environ.get("TEST_FRESH_PROCESSES") == "1"
_ENVIRONMENT = fork_server_environment()  # It is read now, before a test can change it.
_PR_SET_CHILD_SUBREAPER = 36


@functools.cache
def _server():
    """Starts the server, and returns its socket's path and its process."""
    # A TemporaryDirectory would remove itself in a forked worker, which clears the exit handlers.
    folder = tempfile.mkdtemp(prefix="rpcloader-preloaded-")
    atexit.register(shutil.rmtree, folder)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"{folder}/socket")
        listener.listen()
        process = subprocess.Popen(
            [sys.executable, "-u", FOLDER / "server.py", str(listener.fileno())],
            env=_ENVIRONMENT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[listener.fileno()],
        )
        atexit.register(process.communicate)
        return listener.getsockname(), process


class PreloadedProcess(subprocess.Popen):
    """Takes a request for server.py in place of a command.

    Popen starts handover.py, which passes on all that Popen has set up and ends. The fork that has
    taken its place becomes our child, so that waiting and signals work as usual.
    """

    def __init__(self, request, **options):
        path, server = _server()
        prctl = ctypes.CDLL(None).prctl
        prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            command = [sys.executable, "-IS", FOLDER / "handover.py", path, *request]
            super().__init__(command, **options)
            assert os.waitpid(self.pid, 0)[1] == 0
            self.pid = int(server.stdout.readline())
            assert server.stdout.readline() == b"adopted\n"
        finally:
            prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
