"""The launcher that a pool starts on this machine."""

import sys

import psutil
import pytest

from rpcloader import WorkerPool
from rpcloader.net.pool_options import PoolOptions
from rpcloader.trainer.io.local_node import LocalNode


def test_a_failed_start_leaves_no_descriptor_open(key_file, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "no-python"))
    node, before = LocalNode(1, PoolOptions(key_file)), psutil.Process().num_fds()
    for _ in range(5):
        with pytest.raises(FileNotFoundError):
            node.running_at()
    assert psutil.Process().num_fds() <= before


def test_more_workers_than_a_launcher_runs_are_refused_at_once():
    with pytest.raises(ValueError, match="from 1 to 4096"):
        WorkerPool("local:5000")
