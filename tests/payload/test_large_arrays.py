import mmap

import numpy as np
import pytest

from rpcloader.payload import large_arrays
from rpcloader.payload.shared_memory import items_of


def shared(count, dtype=np.int32):
    return np.frombuffer(mmap.mmap(-1, count * np.dtype(dtype).itemsize), dtype)


def shards(count):
    return [shared(300_000) for _ in range(count)]


# The array to write to, the others, and the part that is written.
CASES = {
    "one item of a table beside shards": lambda: (shared(40_000), shards(16), np.s_[7]),
    "a tenth of the smallest shard": lambda: (shared(290_000), shards(40), np.s_[:29_000]),
    "one of thousands": lambda: (shared(2000), list(shared(3_000_000).reshape(3000, -1)), np.s_[:]),
    "a few large records": lambda: (shared(500, [("x", "i4", 2000)]), [], np.s_[:50]),
    "a single record": lambda: (shared(1, [("x", "i4", 500_000)]).reshape(()), [], np.s_[...]),
    "reversed columns": lambda: (shared(900_000).reshape(900, -1)[::-1, ::2], [], np.s_[:90]),
}


@pytest.mark.parametrize("case", CASES)
def test_a_write_is_seen_at_the_next_check(monkeypatch, case):
    monkeypatch.setattr(large_arrays, "_SHARE_OF_TIME", 1e-9)
    written, others, part = CASES[case]()
    arrays = [items_of(array) for array in (*others, written)]
    watched = large_arrays.LargeArrays(((a, large_arrays.checksum_of_items(a)) for a in arrays), ())
    assert watched.first_changed() is None and watched.first_changed() is None
    written[part] = 1
    assert watched.first_changed() is arrays[-1]
