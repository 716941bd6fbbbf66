"""Tells the user, in the trainer, when a loader's second epoch gets almost no cache hits."""

from rpcloader.errors import warn_user

# With fewer calls for each node, chance could explain a lack of hits.
_MIN_CALLS_PER_NODE = 32
# This is a share of the hits that a second epoch should have, which is one call in N with N nodes.
_ALMOST_NONE = 0.05


class HitRate:
    """Counts one loader's cache hits in the current epoch."""

    def __init__(self) -> None:
        self._epochs_with_calls = 0
        self.start_epoch()

    def start_epoch(self) -> None:
        self._hits = self._calls = 0
        self._nodes: set[str] = set()

    def add(self, node: str, hits: int, misses: int) -> None:
        self._hits += hits
        self._calls += hits + misses
        self._nodes.add(node)

    def end_epoch(self) -> None:
        hits, calls, nodes = self._hits, self._calls, len(self._nodes)
        self._epochs_with_calls += calls > 0
        is_telling = self._epochs_with_calls == 2 and calls >= _MIN_CALLS_PER_NODE * nodes
        if is_telling and hits * nodes < _ALMOST_NONE * calls:
            warn_user(
                f"cached functions had only {hits:,} cache hits in {calls:,} calls in this "
                "loader's second epoch. Their keys may hold something that changes, such as a "
                "random argument or the epoch's number in the dataset. Move that out of the cached "
                "function, or name it in ignore= if it has no bearing on the result. If "
                "`rpcloader status` shows that the cache is full, raise --cache-bytes."
            )
