"""Cuts a flood of the user's output. A worker, its node and the trainer each apply it."""

LINES_PER_S = 100
BURST_LINES = 1000


class RateLimit:
    """A token bucket that counts what it refuses."""

    def __init__(self) -> None:
        self.dropped = 0
        self._allowance, self._at = float(BURST_LINES), 0.0

    def admits(self, now: float) -> bool:
        self._allowance = min(BURST_LINES, self._allowance + (now - self._at) * LINES_PER_S)
        self._at = now
        if self._allowance < 1:
            self.dropped += 1
            return False
        self._allowance -= 1
        return True

    def take_dropped(self) -> int:
        dropped, self.dropped = self.dropped, 0
        return dropped
