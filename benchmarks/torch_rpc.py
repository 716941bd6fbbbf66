"""One side of one round of torch.distributed.rpc, which works only once in a process.

python -m benchmarks.torch_rpc server|trainer tcp|default RENDEZVOUS_URL SECONDS
"""

import json
import os
import sys
import warnings

import torch
from torch import Tensor, nn
from torch.distributed import autograd, rpc
from torch.distributed.nn import RemoteModule

from benchmarks.trips import BOTH_WAYS, CALL, FORWARD, time_trips

RANKS = {"trainer": 0, "server": 1}
TRANSPORTS = {"tcp": {"_transports": ["uv"], "_channels": ["mpt_uv", "basic"]}, "default": {}}


def _measure(seconds: float) -> dict[str, float]:
    def both_ways(x: Tensor) -> None:
        with autograd.context() as context:
            # Distributed autograd needs a scalar root. The product makes the gradient a whole
            # tensor.
            autograd.backward(context, [module.forward(x.detach().requires_grad_()).dot(x)])

    module = RemoteModule("server/cpu", nn.Identity)
    trips = {
        CALL: lambda x: rpc.rpc_sync("server", torch.detach, (x,)),
        FORWARD: torch.no_grad()(module.forward),
        BOTH_WAYS: both_ways,
    }
    return time_trips(trips, seconds)


def main(side: str, transport: str, rendezvous: str, seconds: str) -> None:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "You are using a Backend")  # torch's own code causes this.
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    options = rpc.TensorPipeRpcBackendOptions(init_method=rendezvous, **TRANSPORTS[transport])
    rpc.init_rpc(side, rank=RANKS[side], world_size=2, rpc_backend_options=options)
    times_ms = _measure(float(seconds)) if side == "trainer" else None
    rpc.shutdown()  # The server serves until the trainer calls this too.
    print(json.dumps(times_ms), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
