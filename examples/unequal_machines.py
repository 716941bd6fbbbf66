"""Train one model on unequal machines: each worker takes a micro-batch whenever it comes free.

    python unequal_machines.py --workers desktop,laptop,old-laptop

With no arguments, the node is on this machine.
"""

import argparse
import socket
from collections import Counter

import torch
from torch import Tensor, nn

from rpcloader import WorkerPool

MICRO_BATCH = 48


def gradients(model: nn.Module, inputs: Tensor, labels: Tensor) -> tuple[str, list[Tensor]]:
    loss = nn.functional.cross_entropy(model(inputs), labels)
    return socket.gethostname(), list(torch.autograd.grad(loss, list(model.parameters())))


def shared_gradients(
    pool: WorkerPool, model: nn.Module, inputs: Tensor, labels: Tensor, tally: Counter[str]
) -> list[Tensor]:
    parts = list(zip(inputs.split(MICRO_BATCH), labels.split(MICRO_BATCH), strict=True))
    futures = [pool.submit(gradients, model, *part) for part in parts]
    totals = [torch.zeros_like(weight) for weight in model.parameters()]
    # Summed in a fixed order, so that the result doesn't depend on who finishes first.
    for future, (part, _) in zip(futures, parts, strict=True):
        machine, pieces = future.result()
        tally[machine] += 1
        for total, piece in zip(totals, pieces, strict=True):
            total += piece * (len(part) / len(inputs))  # The last micro-batch is smaller.
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workers", help="the nodes, such as 'desktop,laptop'")
    args = parser.parse_args()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))
    tally: Counter[str] = Counter()
    with WorkerPool(args.workers) as pool:
        for step in range(5):
            inputs = torch.randn(500, 16)
            labels = inputs[:, :4].argmax(dim=1)
            shared = shared_gradients(pool, model, inputs, labels, tally)

            _, whole = gradients(model, inputs, labels)  # Only to show that they agree.
            gap = max((a - b).abs().max().item() for a, b in zip(shared, whole, strict=True))
            print(f"step {step}: differs from one large batch's gradient by {gap:.1e}")

            with torch.no_grad():
                for weight, gradient in zip(model.parameters(), shared, strict=True):
                    weight -= 0.5 * gradient
    for machine, count in tally.most_common():
        print(f"{machine} took {count} micro-batches")


if __name__ == "__main__":
    main()
