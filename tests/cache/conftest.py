import os

import pytest

from rpcloader.cache import call, node_cache
from rpcloader.cache.keys import files
from rpcloader.cache.node_cache import NodeCache
from rpcloader.cache.stores.memory import MemoryStore
from rpcloader.node.shared.posix import anonymous_file


@pytest.fixture
def new_store():
    stores = []

    def make(size=64 << 20):
        stores.append(MemoryStore.create(anonymous_file(), size))
        stores[-1].allowed_bytes = size
        return stores[-1]

    yield make
    for store in stores:
        os.close(store.fd)
        vars(store).clear()  # Its mapping holds a descriptor too.


@pytest.fixture
def cache(new_store, monkeypatch):
    """Makes `cached` take this process for a worker, and trust files that are quite new."""
    monkeypatch.setattr(node_cache, "current", NodeCache(new_store(), None))
    monkeypatch.setattr(files, "_TICK_NS", 0)
    monkeypatch.setattr(call, "_known", {})
    return node_cache.current
