"""Debug on this machine while the model trains on another one's GPU.

Start `python -m rpcloader.launch --host 0.0.0.0` there once. It needs none of this code.

    python remote_gpu.py --workers gpubox

To try it without either: python remote_gpu.py --workers local --device cpu
"""

import argparse

import torch
from torch import nn

from rpcloader import RemoteModule


class Classifier(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(nn.Linear(16, width), nn.ReLU(), nn.Linear(width, 4))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workers", required=True, help="the node, such as 'gpubox:6543'")
    parser.add_argument("--device", default="cuda", help="as the node sees it")
    args = parser.parse_args()

    torch.manual_seed(0)
    with RemoteModule(args.workers, Classifier, (256,), device=args.device) as model:
        print(model)
        optimizer = model.optimizer(torch.optim.AdamW, lr=1e-2)
        for step in range(101):
            inputs = torch.randn(64, 16)
            labels = inputs[:, :4].argmax(dim=1)
            logits = model(inputs)  # An ordinary local tensor: set a breakpoint and look at it.
            loss = nn.functional.cross_entropy(logits, labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 25 == 0:
                print(f"step {step:3}: loss {loss.item():.3f}")
        print(model.stats())


if __name__ == "__main__":
    main()
