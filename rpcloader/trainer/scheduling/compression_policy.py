"""`compress="auto"`: has a node compress its batches only while its link is what holds them up."""

from dataclasses import dataclass

from rpcloader.system.rate_limit import doubled_pause

_WINDOW_S = 0.25
_PAUSE_S = 1.0
# Above this, copying bytes off the socket is cheaper than decoding a quarter of them.
_FAST_LINK_BYTES_PER_S = 1.3e9
_SATURATED_SHARE = 0.75
_MAX_CPU_SHARE = 0.4
_FIRST_HOLD_OFF_S = 0.5
_MAX_HOLD_OFF_S = 60.0
_SETTLED_WINDOWS = 4


@dataclass
class _TransferWindow:
    started_at: float
    busy_s: float = 0.0
    cpu_s: float = 0.0
    wire_bytes: int = 0
    decoded_bytes: int = 0
    transfers: int = 0


class CompressionPolicy:
    """Watches one node's finished transfers, and sets `on` while the node should compress."""

    def __init__(self) -> None:
        self.on = False
        self._window: _TransferWindow | None = None
        self._last_at = 0.0
        self._uncoded_bytes_per_s = 0.0
        self._coded_windows = 0
        self._hold_off_s = _FIRST_HOLD_OFF_S
        self._not_before = 0.0

    def observe(
        self, wire_bytes: int, decoded_bytes: int, busy_s: float, cpu_s: float, now: float
    ) -> None:
        began = now - busy_s
        if self._window is None or began - self._last_at > _PAUSE_S:
            self._window = _TransferWindow(began)
        window, self._last_at = self._window, now
        window.busy_s += busy_s
        window.cpu_s += cpu_s
        window.wire_bytes += wire_bytes
        window.decoded_bytes += decoded_bytes
        window.transfers += 1
        # Windows are longer while compression is on, so that one slow moment can't switch it off.
        length_s = _WINDOW_S * (4 if self.on else 1)
        if now - window.started_at >= length_s and window.transfers > 1 and window.busy_s > 0:
            self._decide(window, now)
            self._window = _TransferWindow(now)

    def _decide(self, window: _TransferWindow, now: float) -> None:
        elapsed_s = now - window.started_at
        delivered = window.decoded_bytes / elapsed_s
        link = window.wire_bytes / window.busy_s
        saturated = window.busy_s / elapsed_s > _SATURATED_SHARE and link < _FAST_LINK_BYTES_PER_S
        if not self.on:
            if saturated and window.cpu_s < _MAX_CPU_SHARE * window.busy_s:
                self.on = now >= self._not_before
                self._uncoded_bytes_per_s, self._coded_windows = delivered, 0
            return
        self._coded_windows += 1
        link_would_do = delivered < max(self._uncoded_bytes_per_s, 0.5 * link)
        if link_would_do and not saturated:
            self.on = False
            in_vain = self._coded_windows < _SETTLED_WINDOWS
            last_s = self._hold_off_s if in_vain else 0.0
            self._hold_off_s = doubled_pause(last_s, _FIRST_HOLD_OFF_S, _MAX_HOLD_OFF_S)
            self._not_before = now + self._hold_off_s
