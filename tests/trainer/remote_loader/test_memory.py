"""Bounds on both sides, by the bytes really allocated, and where tensors land."""

import gc
import glob
import os
import weakref
from itertools import islice
from pathlib import Path
from unittest import mock

import pytest
import torch

from rpcloader import RemoteDataLoader, RpcLoaderWarning, WorkerPool
from rpcloader.trainer.remote_loader.device_transfer import DeviceTransfer, Staged
from tests.nodes import wait_until
from tests.toys import BULKY, Numbers, indices_of

MIB = 1 << 20
FLOATS_PER_MIB = MIB // 4


class Ledger:
    """An allocator that knows which of its buffers are still alive."""

    def __init__(self):
        self.live, self.peak = {}, 0

    def __call__(self, size):
        memory = torch.empty(size, dtype=torch.uint8).numpy()
        buffer = torch.from_numpy(memory)
        self.live[buffer.data_ptr()] = size
        weakref.finalize(memory, self.live.pop, buffer.data_ptr())
        self.peak = max(self.peak, sum(self.live.copy().values()))
        return buffer


def epoch_in(loader, allocator):
    transfer = DeviceTransfer(None, None, pin=False)
    transfer.allocator, transfer.stage = allocator, Staged
    with mock.patch("rpcloader.trainer.remote_loader.core.DeviceTransfer", return_value=transfer):
        return iter(loader)


def test_tensors_are_delivered_in_the_very_buffers_that_they_were_received_in(pool):
    ledger = Ledger()
    for indices, values in epoch_in(RemoteDataLoader(Numbers(8, BULKY), 2, workers=pool), ledger):
        assert ledger.live[values.untyped_storage().data_ptr()] == values.nbytes
        assert (values == indices[:, None]).all()


def test_an_allocator_that_fails_costs_one_batch_and_says_so(node):
    failures = [MemoryError("pinned")]

    def allocate(size):
        if failures:
            raise failures.pop()
        return torch.empty(size, dtype=torch.uint8)

    loader = RemoteDataLoader(Numbers(3, BULKY), workers=node, lookahead=0)
    iterator = epoch_in(loader, allocate)
    with pytest.raises(MemoryError):
        next(iterator)
    assert indices_of(iterator) == [1, 2]


@pytest.mark.skipif(torch.accelerator.is_available(), reason="there is an accelerator")
def test_without_an_accelerator_pinning_warns_and_cuda_is_an_error(pool):
    with pytest.warns(RpcLoaderWarning, match="pin_memory"):
        assert indices_of(RemoteDataLoader(Numbers(2), pin_memory=True, workers=pool)) == [0, 1]
    with pytest.raises(RuntimeError, match="CUDA is not available"):
        iter(RemoteDataLoader(Numbers(2), device="cuda", workers=pool))


def test_delivered_batches_never_change_and_labels_hold_no_images(pool):
    kept = []
    for indices, values in RemoteDataLoader(Numbers(60, FLOATS_PER_MIB), workers=pool):
        assert indices.untyped_storage().nbytes() == 8
        if indices.item() % 3 == 0:
            kept.append((indices.item(), values[0, 5:].numpy()))
        else:
            values.zero_()
    assert all((values == index).all() for index, values in kept)


def test_the_trainer_holds_its_budget_plus_one_batch(launchers):
    ledger, node = Ledger(), launchers[0]
    with WorkerPool(node.address, max_buffer_bytes=3 * MIB) as pool:
        loader = RemoteDataLoader(Numbers(40, FLOATS_PER_MIB), prefetch_factor=8, workers=pool)
        iterator = epoch_in(loader, ledger)
        for _ in range(5):
            next(iterator)
            wait_until(lambda: node.status().buffer_bytes >= 10 * MIB)
        assert len([batch[0] for batch in iterator]) == 35
    # One more is the batch that has just been delivered.
    assert 2 * MIB <= ledger.peak <= 5 * MIB + 1000
    gc.collect()
    assert not ledger.live


def shared_memory_of(launcher):
    sizes = {}
    for pid in [launcher.pid, *(process.pid for process in launcher.descendants())]:
        # Unlike pathlib's, this glob passes over a folder that goes while it is read.
        for path in map(Path, glob.glob(f"/proc/{pid}/fd/*")):
            try:
                if "memfd:rpcloader" in os.readlink(path):
                    sizes[path.stat().st_ino] = path.stat().st_blocks * 512
            except OSError:
                continue  # Closed since it was listed.
    return sum(sizes.values())


def test_a_node_holds_its_budget_and_a_stalled_trainer_holds_up_no_other(start_node):
    node = start_node("--max-buffer-bytes=8M", "--max-message-bytes=3M")
    options = {"prefetch_factor": 30}
    dataset = Numbers(100, FLOATS_PER_MIB)
    with WorkerPool(node.address, max_buffer_bytes=0) as stalled_pool:
        stalled = iter(RemoteDataLoader(dataset, workers=stalled_pool, **options))
        first = next(stalled)
        wait_until(lambda: shared_memory_of(node) >= 3 * MIB)
        other, peak = RemoteDataLoader(dataset, workers=node.address, **options), 0
        for index, batch in enumerate(islice(other, 40)):
            assert batch[0] == index
            peak = max(peak, shared_memory_of(node))
        assert peak <= (8 + 2) * MIB * 1.01
        assert indices_of([first, *stalled]) == [*range(100)]
        wait_until(lambda: shared_memory_of(node) == 0)
    with pytest.raises(RuntimeError, match=r"above max_message_bytes \(3,145,728\)"):
        list(RemoteDataLoader(dataset, 4, workers=node.address))
    with pytest.raises(RuntimeError, match=f"An upload to {node.address}"):
        list(RemoteDataLoader(torch.zeros(MIB), workers=node.address))
