"""Serves a node's status to Prometheus. Importing this needs the `metrics` extra."""

import logging
import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import suppress

from prometheus_client import CollectorRegistry, MetricsHandler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from rpcloader.net.handshake import PYTHON_VERSION
from rpcloader.net.messages import Status
from rpcloader.system.event_loop import EventLoop
from rpcloader.version import __version__

logger = logging.getLogger(__name__)

# The port takes no key, so its clients must not be able to use up threads and descriptors.
MAX_CLIENTS = 16
_CLIENT_TIMEOUT_S = 10.0


def _families(status: Status) -> Iterator[Metric]:
    """Yields the metrics. They name no trainer, since anyone who reaches the port can read them."""
    versions = {"version": __version__, "python": PYTHON_VERSION, **status.libraries}
    yield InfoMetricFamily("rpcloader", "Versions on this node.", versions)
    for name, meaning, count in (
        ("batches", "Batches finished.", status.batches),
        ("samples", "Samples in finished batches.", status.samples),
        ("sent_bytes", "Bytes of results sent to trainers.", status.sent_bytes),
        ("busy_seconds", "Time at work, summed over the workers.", status.busy_s),
        ("worker_crashes", "Workers and templates that died.", status.crashes),
        ("cache_hits", "Calls of cached functions that the cache answered.", status.cache.hits),
        ("cache_misses", "Calls of cached functions that were computed.", status.cache.misses),
    ):
        yield CounterMetricFamily(f"rpcloader_{name}", meaning, count)
    for name, meaning, level in (
        ("workers", "Batches that can be worked on at once.", status.workers),
        ("busy_workers", "Batches being worked on.", status.busy_workers),
        ("processes", "Processes below the launcher.", status.processes),
        ("trainers", "Trainers connected.", len(status.trainers)),
        ("buffer_bytes", "Memory held for finished batches.", status.buffer_bytes),
        ("max_buffer_bytes", "The budget for finished batches.", status.max_buffer_bytes),
        ("memory_used_bytes", "Memory used in the cgroup or machine.", status.memory_used_bytes),
        ("memory_limit_bytes", "Memory of the cgroup or machine.", status.memory_limit_bytes),
        ("cache_entries", "Results that the cache holds in memory.", status.cache.entries),
        ("cache_memory_bytes", "Memory that the cache holds.", status.cache.memory_bytes),
        ("cache_max_memory_bytes", "The most that it may hold.", status.cache.max_memory_bytes),
        ("cache_disk_bytes", "What the cache holds on disk.", status.cache.disk_bytes),
        ("load_average", "The machine's load over one minute.", status.load_average),
        ("draining", "1 once the launcher is stopping.", status.draining),
        ("uptime_seconds", "Time since the launcher started.", status.uptime_s),
    ):
        yield GaugeMetricFamily(f"rpcloader_{name}", meaning, level)


class MetricsPort(Collector):
    """Accepts on the supervisor's loop, and answers on threads that read only the last status."""

    def __init__(self, event_loop: EventLoop, listener: socket.socket) -> None:
        self._status: Status | None = None
        self._clients: list[socket.socket] = []
        self._clients_lock = threading.Lock()
        registry = CollectorRegistry()
        registry.register(self)
        self._http = socketserver.BaseServer(
            listener.getsockname(), MetricsHandler.factory(registry)
        )
        event_loop.accept_from(listener, self._serve)

    def update(self, status: Status) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        if self._status:
            yield from _families(self._status)

    def _serve(self, client: socket.socket) -> None:
        client.settimeout(_CLIENT_TIMEOUT_S)
        with self._clients_lock:
            self._clients.append(client)
            if len(self._clients) > MAX_CLIENTS:
                with suppress(OSError):  # That client has hung up already.
                    self._clients.pop(0).shutdown(socket.SHUT_RDWR)
        try:
            threading.Thread(
                target=self._answer, args=(client,), name="rpcloader-metrics", daemon=True
            ).start()
        except RuntimeError as error:  # A lack of threads for a scrape must not stop the node.
            logger.warning("can't serve metrics just now: %s", error)
            self._dismiss(client)

    def _answer(self, client: socket.socket) -> None:
        try:
            self._http.finish_request(client, client.getpeername())
        except (OSError, ValueError) as error:
            logger.debug("a metrics request failed: %r", error)
        finally:
            self._dismiss(client)

    def _dismiss(self, client: socket.socket) -> None:
        with self._clients_lock:
            if client in self._clients:
                self._clients.remove(client)
            client.close()
