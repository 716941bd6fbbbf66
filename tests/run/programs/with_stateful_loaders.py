"""Trains each loader for three epochs, and again from a checkpoint in the second."""

import os
import shutil

import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler
from witness import note, record

dist.init_process_group("gloo")
RANK, SIZE = dist.get_rank(), 32


class Table:
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return note(index), torch.rand(())


class Stream(IterableDataset):
    done = 0

    def __iter__(self):
        for index in range(2 * RANK + get_worker_info().id, SIZE, 4)[self.done :]:
            self.done += 1
            yield Table()[index]

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def by_torchdata(dataset, **options):
    loader, path = StatefulDataLoader(dataset, 2, num_workers=2, **options), f"state {RANK}"
    return (
        loader,
        getattr(loader.sampler, "set_epoch", lambda epoch: None),
        lambda: torch.save(loader.state_dict(), path),
        lambda: loader.load_state_dict(torch.load(path)),
    )


def by_accelerate(**options):
    config = DataLoaderConfiguration(use_stateful_dataloader=True, **options)
    accelerator, folder = Accelerator(cpu=True, dataloader_config=config), f"folder {RANK}"
    loader = accelerator.prepare(DataLoader(Table(), 2, shuffle=True, num_workers=2))

    def save():
        # Ranks that share a folder race to write the loader's state, and all load the winner's.
        accelerator.save_state(folder)
        accelerator.wait_for_everyone()
        if RANK:
            shutil.copy("folder 0/dl_state_dict.bin", folder)

    return loader, loader.set_epoch, save, lambda: accelerator.load_state(folder)


SCENARIOS = [
    lambda: by_torchdata(Table(), sampler=StatefulDistributedSampler(Table())),
    lambda: by_torchdata(Stream()),
    by_accelerate,
    lambda: by_accelerate(use_seedable_sampler=True),
]
for number, build in enumerate(SCENARIOS):
    for is_resumed in (0,) if os.environ.get("ONLY_UNBROKEN") else (0, 1):
        torch.manual_seed(0)
        loader, set_epoch, save, load = build()
        if is_resumed:
            load()
        for epoch in range(is_resumed, 3):
            set_epoch(epoch)
            for step, (indices, draws) in enumerate(loader):
                dropout = torch.rand(1)
                record(torch.tensor([number, is_resumed]), indices, torch.cat([draws, dropout]))
                if (is_resumed, epoch, step) == (0, 1, 2):
                    save()
dist.barrier()
dist.destroy_process_group()
