import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
from witness import Rows, record

dist.init_process_group("gloo")
sampler = DistributedSampler(Rows())
loader = DataLoader(Rows(), 2, sampler=sampler, num_workers=2)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for batch in loader:
        record(batch["x"])
dist.destroy_process_group()
