"""The round trip of a remote call and of a RemoteModule, beside torch.distributed.rpc.

rpcloader always uses TCP. torch is measured over TCP, as between two machines, and with its default
options, under which two processes on one machine share memory.
"""

import json
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import nn

from benchmarks.bench import Bench
from benchmarks.processes import read_ready_line, run_module
from benchmarks.results import RPCLOADER, Row, Table, Target
from benchmarks.servers import Node
from benchmarks.trips import BOTH_WAYS, CALL, FORWARD, time_trips

TORCH_TCP, TORCH_SHARED = "torch, over TCP", "torch, sharing memory"
ROUND_TRIP = Table(
    "Round trip of a tensor on one machine, ms", (RPCLOADER, TORCH_TCP, TORCH_SHARED)
)


def compute(bench: Bench) -> Iterator[Row]:
    """pool.submit and RemoteModule against torch.distributed.rpc, small and with 10 MB."""
    seconds = bench.options.seconds / 2
    contenders = {
        RPCLOADER: _open_rpcloader(bench, seconds),
        TORCH_TCP: nullcontext(partial(_round_of_torch, bench, "tcp", seconds)),
        TORCH_SHARED: nullcontext(partial(_round_of_torch, bench, "default", seconds)),
    }
    targets = [Target("under", 1, peer, within_noise=True) for peer in (TORCH_SHARED, TORCH_TCP)]
    for case, rounds in bench.compare(contenders, lambda run_round: run_round()).items():
        yield Row(ROUND_TRIP, f"compute: {case}", rounds, targets)


@contextmanager
def _open_rpcloader(bench: Bench, seconds: float) -> Iterator[Callable[[], dict[str, float]]]:
    from rpcloader import RemoteModule, WorkerPool

    [server] = bench.servers.launchers([Node()])
    with WorkerPool(server.address) as pool, RemoteModule(pool, nn.Identity) as module:
        trips = {
            CALL: lambda x: pool.submit(torch.detach, x).result(),
            FORWARD: torch.no_grad()(module.forward),
            BOTH_WAYS: lambda x: module(x.detach().requires_grad_()).dot(x).backward(),
        }
        yield partial(time_trips, trips, seconds)


def _round_of_torch(bench: Bench, transport: str, seconds: float) -> dict[str, float]:
    """Run a round in new processes, since an agent that stayed open would slow the others."""
    options = [transport, (bench.folder / uuid.uuid4().hex).as_uri(), seconds]
    with (
        run_module(["benchmarks.torch_rpc", "server", *options], bench.cores.data),
        run_module(["benchmarks.torch_rpc", "trainer", *options], bench.cores.trainer) as trainer,
    ):
        return json.loads(read_ready_line(trainer, r"(\{.*\})"))
