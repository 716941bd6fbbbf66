"""Data nodes for rpcloader and RPCDataloader. They stay up, since importing torch is slow."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

import psutil

from benchmarks.datasets import SLOWDOWN_VARIABLE
from benchmarks.processes import read_ready_line, run_module, wait_for_listening_port


@dataclass(frozen=True)
class Node:
    # None leaves the number to the launcher.
    workers: int | None = 1
    slowdown: float = 1
    host: str = "127.0.0.1"
    namespace: str | None = None
    cache_bytes: int | None = None


NO_CACHE = Node(cache_bytes=0)


@dataclass(frozen=True)
class Server:
    address: str
    process: psutil.Popen
    data_port: int | None = None


def _run_on(
    node: Node, cores: Sequence[int], *arguments: object
) -> AbstractContextManager[psutil.Popen]:
    return run_module(
        [*arguments, "--host", node.host, "--port", 0],
        cores,
        node.namespace,
        {SLOWDOWN_VARIABLE: str(node.slowdown)},
    )


@contextmanager
def run_launcher(node: Node, cores: Sequence[int]) -> Iterator[Server]:
    options = ["--log-level", "WARNING", *(["--workers", node.workers] if node.workers else [])]
    if node.cache_bytes is not None:
        options += ["--cache-bytes", node.cache_bytes]
    with _run_on(node, cores, "rpcloader.launch", *options) as process:
        ports = read_ready_line(process, r"rpcloader listening on (\S+ \(data port \d+)")
        address, *_, data_port = ports.split()
        yield Server(address, process, int(data_port))


@contextmanager
def run_rpcdataloader_worker(node: Node, cores: Sequence[int]) -> Iterator[Server]:
    with _run_on(node, cores, "rpcdataloader.launch", "--parallel", node.workers) as process:
        yield Server(f"{node.host}:{wait_for_listening_port(process)}", process)


class Servers:
    """Starts each server when it is first asked for; `stack` stops them all."""

    def __init__(self, cores: Sequence[int], stack: ExitStack) -> None:
        self._cores = cores
        self._stack = stack
        self._running: dict[tuple, Server] = {}

    def launchers(self, nodes: Sequence[Node]) -> list[Server]:
        return self._provide(run_launcher, nodes)

    def rpcdataloader_workers(self, nodes: Sequence[Node]) -> list[Server]:
        return self._provide(run_rpcdataloader_worker, nodes)

    def _provide(self, run: Callable, nodes: Sequence[Node]) -> list[Server]:
        servers = []
        for position, node in enumerate(nodes):
            # Equal nodes in one list are separate servers.
            key = (run, node, nodes[:position].count(node))
            if key not in self._running:
                self._running[key] = self._stack.enter_context(run(node, self._cores))
            servers.append(self._running[key])
        return servers
