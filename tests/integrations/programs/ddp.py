import sys
from functools import partial

import torch
from torch.nn.parallel import DistributedDataParallel

from tests.integrations import ranks
from tests.integrations.page import run_snippet
from tests.integrations.samples import Numbers

FRAMEWORKS = {"accelerate", "datasets", "lightning", "timm", "transformers", "webdataset"}


def train(job):
    torch.manual_seed(0)
    trace, model = job.trace(), DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def train_step(batch):
        trace.step(batch)
        optimizer.zero_grad()
        model(batch["x"]).sum().backward()
        optimizer.step()

    make_dataset = partial(Numbers, trace.witness)
    run_snippet("DDP", nodes=job.nodes, make_dataset=make_dataset, epochs=2, train_step=train_step)
    yield "train", trace
    yield "weight", model.module.weight.item()
    yield "imported", FRAMEWORKS & set(sys.modules)


if __name__ == "__main__":
    ranks.main(train)
