"""Estimates a link's round trip, and tells it apart from the time that the bytes take."""

from collections import deque

# The estimate is the shortest of this many pings, so that a pause of the trainer doesn't raise it.
_WINDOW_PINGS = 6
_MIN_BUSY_S = 1e-6


class RoundTripEstimator:
    """Follows a delay that falls at once, and one that rises within a few pings.

    A ping also waits behind the results that are on their way to the trainer. Counting that wait as
    distance would put ever more work on a narrow link, so it can't raise the estimate.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self._recent: deque[float] = deque(maxlen=_WINDOW_PINGS)
        self._best_bytes_per_s = 0.0
        # The transfers since the last ping.
        self._bytes, self._busy_s = 0, 0.0

    def pinged(self, elapsed_s: float, bytes_ahead: int) -> None:
        """`bytes_ahead` had been asked for, and had not arrived, when the ping was sent."""
        if self._bytes:
            rate = self._bytes / max(self._busy_s, _MIN_BUSY_S)
            self._best_bytes_per_s = max(self._best_bytes_per_s, rate)
            self._bytes, self._busy_s = 0, 0.0
        if bytes_ahead and self._recent:
            rate = self._best_bytes_per_s
            queued_s = bytes_ahead / rate if rate else elapsed_s
            elapsed_s = min(elapsed_s, max(self.seconds, elapsed_s - queued_s))
        self._recent.append(elapsed_s)
        self.seconds = min(self._recent)

    def transferred(self, size: int, asked_at: float, free_at: float, ended_at: float) -> float:
        """Returns how long the transfer kept the link busy.

        Its first byte can't come before a round trip has passed and the previous transfer is over.
        """
        if not self._recent or ended_at - asked_at < self.seconds:
            self.seconds = ended_at - asked_at
            self._recent.append(self.seconds)
        busy_s = max(0.0, ended_at - max(free_at, asked_at + self.seconds))
        self._bytes += size
        self._busy_s += busy_s
        return busy_s
