"""A failure here means that torch has changed something private."""

import inspect

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate, get_worker_info
from torch.utils.data._utils import collate, worker

from rpcloader import RemoteDataLoader
from rpcloader.torch_compat import torch_internals
from tests.toys import Made


def test_worker_info_can_be_set(monkeypatch):
    monkeypatch.setattr(worker, "_worker_info", None)
    torch_internals.set_worker_info(1, 2, 3, "data")
    info = get_worker_info()
    assert (info.id, info.num_workers, info.seed, info.dataset) == (1, 2, 3, "data")
    assert not torch_internals.stock_tensor_collation([torch.ones(1)]).is_shared()


def test_tensor_collation_can_be_replaced(monkeypatch):
    monkeypatch.setitem(collate.default_collate_fn_map, torch.Tensor, collate.collate_tensor_fn)
    torch_internals.replace_tensor_collation(lambda batch, **_: "ours")
    assert default_collate([(torch.ones(1), np.ones(1))]) == ["ours", "ours"]


def test_numpy_is_seeded_as_in_a_torch_worker():
    dataset = Made(1, lambda _: (get_worker_info().seed, np.random.rand()))
    [(seed, drawn)] = DataLoader(dataset, None, num_workers=1, multiprocessing_context="fork")
    assert np.random.RandomState(torch_internals.numpy_worker_seed(seed, 0)).rand() == drawn


def test_a_process_that_is_no_fork_can_use_cuda():
    assert torch_internals.is_forked_from_cuda() is False


def test_pinning_calls_an_objects_own_method():
    class Custom:
        def pin_memory(self):
            return "pinned"

    assert torch_internals.pin({"a": [Custom()], "b": "text"}) == {"a": ["pinned"], "b": "text"}


def test_the_loader_takes_all_of_torchs_arguments_in_order():
    theirs, ours = (
        [(p.name, p.kind, p.default) for p in inspect.signature(kind.__init__).parameters.values()]
        for kind in (DataLoader, RemoteDataLoader)
    )
    assert ours[: len(theirs)] == theirs


def test_a_loader_gets_its_iterator_from_the_seam_and_resets_a_persistent_one():
    class Ours(torch_internals.PersistentIteratorSeam):
        restarts = 0

        def restart(self, loader):
            self.restarts += 1

        def __next__(self):
            raise StopIteration

    torch_internals.replace_iterator_source(lambda loader: Ours())
    try:
        loader = DataLoader(range(2), num_workers=1, persistent_workers=True)
        assert iter(loader) is iter(loader) and iter(loader).restarts == 2
    finally:
        torch_internals.replace_iterator_source(torch_internals.torch_iterator)
    assert torch_internals.is_torch_iterator(iter(DataLoader(range(2))))
