"""What a node has done, for `rpcloader status` and the metrics."""

from collections import deque
from dataclasses import dataclass, field

_RATE_WINDOW_S = 5.0


@dataclass
class Counters:
    """Totals since the launcher started, and enough of their past to give recent rates."""

    batches: int = 0
    samples: int = 0
    sent_bytes: int = 0
    crashes: int = 0
    busy_s: float = 0.0
    _history: deque[tuple[float, int, int]] = field(default_factory=deque)

    def note_time(self, now: float) -> None:
        self._history.append((now, self.samples, self.sent_bytes))
        while now - self._history[0][0] > _RATE_WINDOW_S:
            self._history.popleft()

    def rates(self, now: float) -> tuple[float, float]:
        """Samples and bytes per second, lately."""
        then, samples, sent_bytes = self._history[0]
        elapsed_s = max(now - then, 1e-3)
        return (self.samples - samples) / elapsed_s, (self.sent_bytes - sent_bytes) / elapsed_s
