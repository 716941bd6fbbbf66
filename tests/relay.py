"""A stretch of network between a trainer and a node, which a test can watch, slow down or break."""

import contextlib
import queue
import socket
import threading
import time

# Another loopback address, so that the node's data port has the same number through the relay.
_HOST = "127.0.0.2"


class Relay:
    def __init__(
        self,
        launcher,
        data="relayed",
        record=False,
        bytes_per_s=None,
        forgets_after_s=None,
        round_trip_s=0,
    ):
        self.recorded = bytearray()
        # Once this many more bytes have come from the data port, `on_trip` runs.
        self.trip_after = None
        self.on_trip = self.cut
        self.bytes_per_s, self._record, self.round_trip_s = bytes_per_s, record, round_trip_s
        # By "to trainer" or "to node": given the next bytes of a data connection, those to pass on.
        self.rewrite = {}
        # As a NAT does: a connection that has been idle for so long passes nothing any more.
        self.forgotten, self._forgets_after_s, self._used_at = set(), forgets_after_s, {}
        self._flowing = threading.Event()
        self._flowing.set()
        self._connections, self._listeners, self._threads = set(), [], []
        self._listen(launcher.port, lambda near: self._join(near, launcher.port, False))
        if data == "relayed":
            self._listen(
                launcher.data_port, lambda near: self._join(near, launcher.data_port, True)
            )
        elif data == "impostor":
            self._listen(launcher.data_port, lambda near: near.sendall(bytes(64)))
        self.address = f"{_HOST}:{launcher.port}"

    def _start(self, target, *args):
        thread = threading.Thread(target=target, args=args, daemon=True)
        thread.start()
        self._threads.append(thread)
        return thread

    def _listen(self, port, serve):
        self._listeners.append(socket.create_server((_HOST, port)))
        self._start(self._accept, self._listeners[-1], serve)

    def _accept(self, listener, serve):
        with contextlib.suppress(OSError):  # How it learns that the relay has closed.
            while True:
                near = listener.accept()[0]
                self._connections.add(near)
                self._start(serve, near)

    def _join(self, near, port, is_data):
        with near, socket.socket() as far:
            self._connections.add(far)
            if far.connect_ex(("127.0.0.1", port)) == 0:
                for end in (near, far):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                upstream = self._start(self._copy, near, far, is_data and "to node")
                self._copy(far, near, is_data and "to trainer")
                upstream.join()
        self._connections -= {near, far}

    def _delayed(self, source):
        """What `source` gives, each piece half a round trip later, however many are on the way."""
        pieces = queue.SimpleQueue()

        def read():
            with contextlib.suppress(OSError):  # It may be cut.
                for data in _pieces(source):
                    pieces.put((time.monotonic() + self.round_trip_s / 2, data))
            pieces.put(None)

        self._start(read)
        for due_at, data in iter(pieces.get, None):
            time.sleep(max(0, due_at - time.monotonic()))
            yield data

    def _copy(self, source, sink, direction):
        is_batches = direction == "to trainer"
        with contextlib.suppress(OSError):  # Either end may be cut.
            for data in self._delayed(source) if self.round_trip_s else _pieces(source):
                if rewrite := self.rewrite.get(direction):
                    data = rewrite(data)
                if is_batches and self.trip_after is not None:
                    self.trip_after -= len(data)
                    if self.trip_after < 0:
                        self.trip_after = None
                        self.on_trip()
                self._flowing.wait()
                if self._has_forgotten(frozenset([source, sink])):
                    continue
                if self._record:
                    self.recorded += data
                while is_batches and (rate := self.bytes_per_s) and len(data) > rate // 20:
                    sink.sendall(data[: rate // 20])
                    data = data[rate // 20 :]
                    time.sleep(0.05)
                if is_batches and (rate := self.bytes_per_s):
                    time.sleep(len(data) / rate)
                sink.sendall(data)
        self._flowing.wait()
        _hang_up([source, sink])

    def _has_forgotten(self, flow):
        now = time.monotonic()
        idle_s, self._used_at[flow] = now - self._used_at.get(flow, now), now
        if self._forgets_after_s and idle_s > self._forgets_after_s:
            self.forgotten.add(flow)
        return flow in self.forgotten

    def cut(self):
        _hang_up(self._connections)

    def swallow(self):
        """A black hole: nothing passes, and nothing says so."""
        self._flowing.clear()

    def restore(self):
        self._flowing.set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._flowing.set()
        _hang_up(self._listeners)
        for thread in self._threads:
            while thread.is_alive():
                self.cut()
                thread.join(0.1)
        for end in [*self._listeners, *self._connections]:
            end.close()


def _pieces(source):
    return iter(lambda: source.recv(64 << 10), b"")


def _hang_up(ends):
    for end in list(ends):
        with contextlib.suppress(OSError):  # It is down already.
            end.shutdown(socket.SHUT_RDWR)
