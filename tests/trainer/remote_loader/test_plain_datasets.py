"""What it costs to keep a plain dataset up to date on the nodes."""

import importlib
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from rpcloader import RemoteDataLoader, RpcLoaderWarning
from rpcloader.trainer.remote_loader import dataset_versions
from tests.scripts import write_files
from tests.toys import Numbers, read_log

MODULE = """
    import os
    with open({log!r}, "a") as log:
        print(os.getpid(), file=log)
    OFFSET = 0
    LARGE = bytearray(2 << 20)

    class Counting:
        epoch = 0
        def __len__(self): return 1
        def __getitem__(self, _): return self.epoch + OFFSET + LARGE[-1]
"""


def test_a_changed_dataset_does_not_import_its_modules_again(node, tmp_path, monkeypatch):
    write_files(tmp_path, {"counted_import.py": MODULE.format(log=str(tmp_path / "imports"))})
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("counted_import")
    try:
        dataset, seen = module.Counting(), []
        loader = RemoteDataLoader(dataset, None, workers=node)
        for dataset.epoch, module.OFFSET in [(0, 0), (1, 0), (2, 10), (3, 0), (3, 20)]:
            seen += loader
        dataset.epoch, module.LARGE[-1] = 4, 100
        seen += loader
    finally:
        del sys.modules["counted_import"]
    assert seen == [0, 1, 12, 3, 23, 124]
    assert len(read_log(tmp_path / "imports")) == 2  # Here and on the node.


def test_checking_a_large_dataset_takes_no_copy_and_misses_no_byte(node):
    data = torch.zeros(2, 8 << 20, dtype=torch.uint8)
    loader = RemoteDataLoader(
        TensorDataset(data), None, collate_fn=lambda s: int(s[0][-1]), workers=node
    )
    assert list(loader) == [0, 0]
    tracemalloc.start()
    try:
        assert list(loader) == [0, 0]
        assert tracemalloc.get_traced_memory()[1] < data.nbytes / 4
    finally:
        tracemalloc.stop()
    data[-1, -1] = 7
    assert list(loader) == [0, 7]


def test_a_slow_check_is_explained_once(node, monkeypatch):
    monkeypatch.setattr(dataset_versions, "_SLOW_CHECK_S", 0)
    loader = RemoteDataLoader(Numbers(2), workers=node)
    with pytest.warns(RpcLoaderWarning, match="checking the dataset.*RemoteDataset") as caught:
        for _ in range(3):
            list(loader)
    assert len(caught) == 1


class Listed(torch.utils.data.Dataset):
    """Long enough for its list to be packed in chunks. A sample is the list's last item."""

    def __init__(self):
        self.samples = self.alias = [(f"photos/{n}.jpg", n % 2) for n in range(70_000)]

    def __len__(self):
        return 1

    def __getitem__(self, _):
        return repr((len(self.samples), self.samples[-1], self.alias is self.samples))


@pytest.mark.parametrize("inline", [False, True])
def test_no_change_to_a_long_list_goes_unnoticed(node, inline):
    dataset = Listed()
    samples = dataset.samples
    changes = [
        lambda: None,
        lambda: samples.__setitem__(-1, (samples[-1][0], 1.0)),  # Equal to what it replaces.
        samples.reverse,
        samples.pop,
        lambda: samples.append(("a list can change", [1])),
        lambda: samples[-1][1].append(2),
        samples.pop,
        lambda: setattr(dataset, "alias", list(samples)),
    ]
    with RemoteDataLoader(dataset, None, workers="inline" if inline else node) as loader:
        for change in changes:
            change()
            assert list(loader) == [dataset[0]]


def test_an_unchanged_long_list_is_not_pickled_again(node):
    dataset = Listed()
    with RemoteDataLoader(dataset, None, workers=node) as loader:
        list(loader)
        tracemalloc.start()
        try:
            assert list(loader) == [dataset[0]]
            # The pickler's memo alone would take 32 bytes for each pair.
            assert tracemalloc.get_traced_memory()[1] < 24 * len(dataset.samples)
        finally:
            tracemalloc.stop()


def many_small_and_some_large(indices):
    small = [np.arange(n % 7 * 30, dtype=("<f4", ">i2", "u1")[n % 3]) for n in range(300)]
    small += [np.arange(6.0).reshape(2, 3).T, np.array(3), torch.ones(2, 3).T, torch.empty(0)]
    large = [np.full(9000, n) for n in range(3)]
    return [large[0], *small[:100], large[1], *small[100:], large[2]]


def test_many_small_arrays_arrive_whole_and_each_on_its_own_memory(node):
    with RemoteDataLoader(Numbers(1), collate_fn=many_small_and_some_large, workers=node) as loader:
        [batch] = loader
    for ours, theirs in zip(batch, many_small_and_some_large([0]), strict=True):
        assert (type(ours), ours.dtype, ours.shape) == (type(theirs), theirs.dtype, theirs.shape)
        assert ours.tolist() == theirs.tolist()
        ours[...] = 1  # A later array that shared this memory would now differ.
