"""Limits how often things happen: lines of the user's output, and tries at what keeps failing."""

LINES_PER_S = 100
BURST_LINES = 1000


def doubled_pause(pause_s: float, first_s: float, max_s: float) -> float:
    """Returns the pause that follows one of `pause_s`, which is 0 if there has been none yet."""
    return min(max_s, max(first_s, 2 * pause_s))


class RateLimit:
    """A token bucket that cuts a flood of output, and counts the lines that it drops.

    A worker, its node and the trainer each have one.
    """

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
