"""A slow link between two new network namespaces, neither connected to the machine's network."""

import ctypes
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from benchmarks.bench import Skipped

CLONE_NEWNET = 0x40000000
DEVICE = "link0"


@dataclass(frozen=True)
class End:
    namespace: str
    host: str


@contextmanager
def shaped_link(rate: str) -> Iterator[tuple[End, End]]:
    """Give the trainer's end and the data node's. `rate` is in tc's words, such as "1gbit"."""
    if os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("tc")):
        raise Skipped("network namespaces need root, and iproute2's ip and tc")
    trainer = End(f"rpcloader-bench-{os.getpid()}-trainer", "10.78.0.1")
    data = End(f"rpcloader-bench-{os.getpid()}-data", "10.78.0.2")
    with ExitStack() as stack:
        for end in (trainer, data):
            try:
                _run(f"ip netns add {end.namespace}")
            except subprocess.CalledProcessError as error:  # As for root in most containers.
                raise Skipped("this machine refuses to make a network namespace") from error
            stack.callback(_run, f"ip netns delete {end.namespace}")
        peer = f"peer name {DEVICE} netns {data.namespace}"
        _run(f"ip -n {trainer.namespace} link add {DEVICE} type veth {peer}")
        for end in (trainer, data):
            _run(f"ip -n {end.namespace} address add {end.host}/24 dev {DEVICE}")
            _run(f"ip -n {end.namespace} link set {DEVICE} up")
            _run(f"ip -n {end.namespace} link set lo up")
            shaping = f"tbf rate {rate} burst 1mb latency 20ms"
            _run(f"tc -n {end.namespace} qdisc add dev {DEVICE} root {shaping}")
        yield trainer, data


def enter_namespace(name: str) -> None:
    """Move this thread, and those that it starts from now on. `os.setns` needs Python 3.12."""
    with open(f"/var/run/netns/{name}", "rb") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), f"cannot enter the network namespace {name}")


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True, timeout=30)
