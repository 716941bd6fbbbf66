"""A minimal event loop: descriptors and timers, on one thread."""

import heapq
import itertools
import logging
import selectors
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import Protocol

logger = logging.getLogger(__name__)

Callback = Callable[[], object]
_ACCEPT_PAUSE_S = 1.0


class HasFileno(Protocol):
    def fileno(self) -> int: ...


class Timer:
    def __init__(self, callback: Callback) -> None:
        self.callback: Callback | None = callback

    def cancel(self) -> None:
        self.callback = None


class _Watch:
    def __init__(self) -> None:
        self.read: Callback | None = None
        self.write: Callback | None = None


class EventLoop:
    """Calls back when a descriptor is ready or a timer is due. Its owner drives it."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._watches: dict[int, _Watch] = {}
        self._timers: list[tuple[float, int, Timer]] = []
        self._sequence = itertools.count()

    def watch(
        self, source: HasFileno | int, read: Callback | None, write: Callback | None = None
    ) -> None:
        """Replaces the callbacks of `source`. Pass None for both before closing `source`."""
        fd = source if isinstance(source, int) else source.fileno()
        events = (selectors.EVENT_READ if read else 0) | (selectors.EVENT_WRITE if write else 0)
        watch = self._watches.get(fd)
        if watch is None:
            if not events:
                return
            watch = self._watches[fd] = _Watch()
            self._selector.register(fd, events, watch)
        elif events:
            self._selector.modify(fd, events, watch)
        else:
            self._selector.unregister(fd)
            del self._watches[fd]
        watch.read, watch.write = read, write

    def accept_from(self, listener: socket.socket, take: Callable[[socket.socket], object]) -> None:
        """Passes each new connection to `take`, until `listener` is no longer watched."""

        def accept() -> None:
            try:
                connection, _ = listener.accept()
            except (BlockingIOError, ConnectionError):
                return  # The peer has hung up already.
            except OSError as error:
                # With no free descriptor the listener stays readable, and the loop would spin.
                port = listener.getsockname()[1]
                logger.warning("can't accept a connection on port %d just now: %s", port, error)
                self.watch(listener, None)
                self.after(_ACCEPT_PAUSE_S, partial(self.watch, listener, accept))
            else:
                take(connection)

        listener.setblocking(False)
        self.watch(listener, accept)

    def after(self, delay_s: float, callback: Callback) -> Timer:
        timer = Timer(callback)
        heapq.heappush(self._timers, (time.monotonic() + delay_s, next(self._sequence), timer))
        return timer

    def run_once(self, deadline: float | None = None) -> None:
        """Waits for an event, a timer or the monotonic `deadline`, and handles what is due."""
        timers = self._timers
        if timers and (deadline is None or timers[0][0] < deadline):
            deadline = timers[0][0]
        timeout = None if deadline is None else max(0.0, deadline - time.monotonic())
        for key, events in self._selector.select(timeout):
            watch = key.data
            if events & selectors.EVENT_READ and watch.read:
                watch.read()
            if events & selectors.EVENT_WRITE and watch.write:
                watch.write()
        now = time.monotonic()
        while timers and timers[0][0] <= now:
            callback = heapq.heappop(timers)[2].callback
            if callback:
                callback()

    def close(self) -> None:
        self._selector.close()
        self._watches.clear()
        self._timers.clear()
