"""New network namespaces with no route out: one alone, or two with a slow link between them."""

import ctypes
import multiprocessing
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
    with _shaped_link(rate) as ends:
        return _in_namespace(ends[0].namespace, bench, measure, *ends)


def without_network(bench: Bench, measure: Callable[[Bench], list[Row]]) -> list[Row]:
    """Call `measure` where it and its children have only a loopback of their own."""
    with new_namespace("alone") as namespace:
        return _in_namespace(namespace, bench, measure)


def _in_namespace(namespace: str, bench: Bench, measure: Callable, *ends: End) -> list[Row]:
    # We need a new process, since the threads that are already running would stay in this
    # namespace.
    with multiprocessing.get_context("spawn").Pool(1) as process:
        rows = process.apply(
            _measure_inside, (namespace, bench.options, bench.cores, measure, ends)
        )
        process.close()
        process.join()
    return rows


def _measure_inside(
    namespace: str, options: Options, cores: Cores, measure: Callable, ends: tuple[End, ...]
) -> list[Row]:
    _enter_namespace(namespace)
    with open_bench(options, cores) as bench:
        return measure(bench, *ends)


@contextmanager
def new_namespace(role: str) -> Iterator[str]:
    """Yield the name of a new namespace, whose only interface is its own loopback."""
    if os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("tc")):
        raise Skipped("network namespaces need root, and iproute2's ip and tc")
    name = f"rpcloader-bench-{os.getpid()}-{role}"
    try:
        _run(f"ip netns add {name}")
    except subprocess.CalledProcessError as error:  # Most containers refuse this even to root.
        raise Skipped("this machine refuses to make a network namespace") from error
    try:
        _run(f"ip -n {name} link set lo up")
        yield name
    finally:
        _run(f"ip netns delete {name}")


@contextmanager
def _shaped_link(rate: str) -> Iterator[tuple[End, End]]:
    with new_namespace("trainer") as trainers, new_namespace("data") as nodes:
        trainer, data = End(trainers, "10.78.0.1"), End(nodes, "10.78.0.2")
        peer = f"peer name {DEVICE} netns {data.namespace}"
        _run(f"ip -n {trainer.namespace} link add {DEVICE} type veth {peer}")
        for end in (trainer, data):
            _run(f"ip -n {end.namespace} address add {end.host}/24 dev {DEVICE}")
            _run(f"ip -n {end.namespace} link set {DEVICE} up")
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
