"""Ports that misbehave, and the command as a process."""

import contextlib
import socket
import subprocess
import sys

COMMAND = [sys.executable, "-m", "rpcloader"]
HOSTILE = "evil\x1b[2J\x07\r\n\x9b\u202egnp.exe"
ESCAPED = r"evil\x1b[2J\x07\r\n\x9b\u202egnp.exe"

# Its fork server sleeps and never loads torch, which saves the tests seconds.
ODD_NODE = f"""
import signal, socket, sys, types
from rpcloader.net import handshake

handshake.PYTHON_VERSION = "3.99"
socket.gethostname = lambda: {HOSTILE!a}
runner = sys.modules["rpcloader.node.child.command_loop"] = types.ModuleType("runner")
runner.main = lambda *descriptors: signal.pause()
"""


@contextlib.contextmanager
def refusing_port():
    """Bound, so that nothing else takes it, but not listening."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@contextlib.contextmanager
def silent_port():
    """Takes connections and says nothing, as a frozen launcher does."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        yield listener, f"127.0.0.1:{listener.getsockname()[1]}"


@contextlib.contextmanager
def running(*words, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
    with subprocess.Popen([*COMMAND, *map(str, words)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def row(output, start):
    """From the tables above the caches', which has a row for the same node once that is used."""
    lines = output.partition("CACHE OF")[0].splitlines()
    (line,) = [line for line in lines if line.startswith(f"{start}  ")]
    return line.split()
