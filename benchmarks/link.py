"""A slow link between two new network namespaces, neither connected to the machine's network."""

import ctypes
import multiprocessing
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from benchmarks.bench import Bench, Options, Skipped, open_bench
from benchmarks.cpu import Cores
from benchmarks.results import Row

CLONE_NEWNET = 0x40000000
DEVICE = "link0"


@dataclass(frozen=True)
class End:
    namespace: str
    host: str


Measure = Callable[[Bench, End, End], list[Row]]


def across_link(bench: Bench, rate: str, measure: Measure) -> list[Row]:
    """Call `measure` at the trainer's end, with both ends. `rate` is as for tc, such as "1gbit"."""
    # A new process, since threads that are already running here would stay in this namespace.
    with _shaped_link(rate) as ends, multiprocessing.get_context("spawn").Pool(1) as process:
        rows = process.apply(_measure_inside, (measure, *ends, bench.options, bench.cores))
        process.close()
        process.join()
    return rows


def _measure_inside(
    measure: Measure, trainer: End, data: End, options: Options, cores: Cores
) -> list[Row]:
    _enter_namespace(trainer.namespace)
    with open_bench(options, cores) as bench:
        return measure(bench, trainer, data)


@contextmanager
def _shaped_link(rate: str) -> Iterator[tuple[End, End]]:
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


def _enter_namespace(name: str) -> None:
    """Move this thread, and those that it starts from now on. `os.setns` needs Python 3.12."""
    with open(f"/var/run/netns/{name}", "rb") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), f"cannot enter the network namespace {name}")


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True, timeout=30)
