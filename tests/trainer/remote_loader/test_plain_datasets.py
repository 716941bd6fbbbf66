"""What it costs to keep a plain dataset up to date on the nodes."""

import importlib
import sys
import tracemalloc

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
