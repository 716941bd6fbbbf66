"""Run a network's first layers here and the rest on a node, and see what each cut point costs.

    python split_network.py --workers server

With no arguments, the node is on this machine.
"""

import argparse
import time
from statistics import median

import torch
from torch import nn

from rpcloader import RemoteModule, WorkerPool

REPEATS = 10


def convnet() -> nn.Sequential:
    widths = [(3, 16), (16, 32), (32, 64), (64, 64)]
    blocks = [
        nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for a, b in widths
    ]
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    return nn.Sequential(*blocks, head).eval()


@torch.inference_mode()
def measure(front: nn.Module, back: RemoteModule, image: torch.Tensor) -> str:
    back(front(image))  # The first pass sets up kernels and buffers.
    totals_s = []
    for _ in range(REPEATS):
        started = time.perf_counter()
        back(front(image))
        totals_s.append(time.perf_counter() - started)
    calls = back.stats().recent[-REPEATS:]
    times_s = (totals_s, [call.link_s for call in calls], [call.compute_s for call in calls])
    milliseconds = "".join(f"{1e3 * median(column):10.2f}" for column in times_s)
    return f"{milliseconds}{calls[-1].sent_bytes:12}{calls[-1].received_bytes:12}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workers", help="the node, such as 'server:6543'")
    parser.add_argument("--device", default="cpu", help="as the node sees it")
    args = parser.parse_args()

    network, image = convnet(), torch.rand(1, 3, 96, 96)
    print("blocks here  total ms   link ms   node ms    bytes up  bytes down")
    with WorkerPool(args.workers) as pool:
        for cut in range(len(network)):
            with RemoteModule(pool, network[cut:], device=args.device) as back:
                print(f"{cut:11}{measure(network[:cut], back, image)}")


if __name__ == "__main__":
    main()
