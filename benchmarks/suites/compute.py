"""The round trip of a remote call and of a RemoteModule, beside torch.distributed.rpc.

torch's side keeps its default options, under which processes on one machine may exchange tensors
through shared memory. rpcloader always uses TCP. Run as a module, this is torch's server.
"""

import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

import torch
from torch import Tensor, nn

from benchmarks.bench import Bench
from benchmarks.consume import for_at_least
from benchmarks.processes import read_ready_line, run_module
from benchmarks.results import RPCLOADER, Rounds, Row, Table, Target
from benchmarks.servers import Node

TORCH_RPC = "torch, distributed.rpc"
ROUND_TRIP = Table("Round trip of a tensor on one machine, ms", (RPCLOADER, TORCH_RPC))
FLOATS = {"64 bytes": 16, "10 MB": 2_500_000}
CALL, FORWARD, BOTH_WAYS = "call", "forward", "forward and backward"
WARM_UP_TRIPS = 5

Trips = Mapping[str, Callable[[Tensor], object]]


def compute(bench: Bench) -> Iterator[Row]:
    """pool.submit and RemoteModule against torch.distributed.rpc, small and with 10 MB."""
    measure = partial(_measure, seconds=bench.options.seconds / 2)
    results: dict[str, Rounds] = {}
    # Not in alternation: torch's agent polls on both cores for as long as it is open.
    for name, opener in ((RPCLOADER, _open_rpcloader), (TORCH_RPC, _open_torch_rpc)):
        with warnings.catch_warnings():
            if name == TORCH_RPC:
                warnings.filterwarnings("ignore", "The data side is busy")
            for case, rounds in bench.compare({name: opener(bench)}, measure).items():
                results.setdefault(case, {}).update(rounds)
    target = Target("under", 1, TORCH_RPC, within_noise=True)
    for case, rounds in results.items():
        yield Row(ROUND_TRIP, f"compute: {case}", rounds, [target])


def _measure(trips: Trips, seconds: float) -> dict[str, float]:
    return {
        f"{name}, {size}": _median_ms(partial(trip, torch.randn(floats)), seconds)
        for name, trip in trips.items()
        for size, floats in FLOATS.items()
    }


def _median_ms(trip: Callable[[], object], seconds: float) -> float:
    times_s = []
    for _ in for_at_least(seconds, 2 * WARM_UP_TRIPS):
        started = time.perf_counter()
        trip()
        times_s.append(time.perf_counter() - started)
    return 1000 * median(times_s[WARM_UP_TRIPS:])


@contextmanager
def _open_rpcloader(bench: Bench) -> Iterator[Trips]:
    from rpcloader import RemoteModule, WorkerPool

    [server] = bench.servers.launchers([Node()])
    with WorkerPool(server.address) as pool, RemoteModule(pool, nn.Identity) as module:
        yield {
            CALL: lambda x: pool.submit(torch.detach, x).result(),
            FORWARD: torch.no_grad()(module.forward),
            BOTH_WAYS: lambda x: module(x.detach().requires_grad_()).dot(x).backward(),
        }


@contextmanager
def _open_torch_rpc(bench: Bench) -> Iterator[Trips]:
    from torch.distributed import autograd, rpc
    from torch.distributed.nn import RemoteModule

    def both_ways(x: Tensor) -> None:
        with autograd.context() as context:
            # It takes only scalar roots. The product makes the gradient a whole tensor.
            autograd.backward(context, [module.forward(x.detach().requires_grad_()).dot(x)])

    rendezvous = bench.folder / "rpc-rendezvous"
    quiet = {"PYTHONWARNINGS": "ignore::RuntimeWarning:runpy"}  # The registry imports this file.
    with run_module([__name__, rendezvous], bench.cores.data, environment=quiet) as server:
        read_ready_line(server, r"(starting)")
        _join(rendezvous, "trainer", rank=0)
        try:
            module = RemoteModule("server/cpu", nn.Identity)
            yield {
                CALL: lambda x: rpc.rpc_sync("server", torch.detach, (x,)),
                FORWARD: torch.no_grad()(module.forward),
                BOTH_WAYS: both_ways,
            }
        finally:
            rpc.shutdown()


def _join(rendezvous: Path, name: str, rank: int) -> None:
    from torch.distributed import rpc

    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    options = rpc.TensorPipeRpcBackendOptions(init_method=rendezvous.as_uri())
    rpc.init_rpc(name, rank=rank, world_size=2, rpc_backend_options=options)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("starting", flush=True)
    _join(Path(sys.argv[1]), "server", rank=1)
    torch.distributed.rpc.shutdown()  # Serves until the trainer calls this too.
