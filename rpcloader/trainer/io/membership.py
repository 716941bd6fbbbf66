"""Which nodes a pool wants, and the threads that keep trying to reach those that it lacks."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import zmq

from rpcloader.errors import (
    AuthenticationError,
    NodeUnavailableError,
    RpcLoaderError,
    VersionMismatchError,
)
from rpcloader.net.addresses import Address, WorkerList
from rpcloader.net.dialer import Connection, Dialer
from rpcloader.net.discovery import look_up, read_announced
from rpcloader.trainer.io.interface import NodeStatus
from rpcloader.trainer.io.local_node import LocalNode

logger = logging.getLogger(__name__)

_FOLDER_INTERVAL_S = 0.5
_DNS_INTERVAL_S = 2.0
_FIRST_RETRY_S = 0.1
_MAX_RETRY_S = 1.0
_RETRY_AFTER_REFUSAL_S = 5.0
_LOCAL = "local"


@dataclass(eq=False)
class WantedNode:
    """A node that the pool wants, connected or not. A NodeLink is one connection to it."""

    name: str
    locate: Callable[[], Address]
    status: NodeStatus
    # False once the node is gone from its folder or DNS name, which stops its dial thread.
    wanted: bool = True


class Membership:
    """Keeps one dial thread running for each wanted node that is not connected.

    Its methods run on the I/O thread, to which its own threads report through `post`.
    """

    def __init__(
        self,
        workers: WorkerList,
        local: LocalNode | None,
        dialer: Dialer,
        stop: threading.Event,
        post: Callable[..., None],
        on_connected: Callable[[WantedNode, Connection], None],
        warn: Callable[[str], None],
    ) -> None:
        self.nodes: dict[str, WantedNode] = {}
        self.folders_read = not workers.may_grow
        # What each folder and DNS name last gave.
        self._found: dict[object, list[Address]] = {}
        self._workers, self._dialer, self._stop = workers, dialer, stop
        self._post, self._on_connected = post, on_connected
        self._statuses: tuple[NodeStatus, ...] | None = None
        self._warn = warn
        self._threads: list[threading.Thread] = []
        for address in workers.addresses:
            self._add(address, listed=True)
        if local:
            self.nodes[_LOCAL] = WantedNode(
                _LOCAL, local.running_at, NodeStatus(_LOCAL, listed=True)
            )

    def start(self) -> None:
        for node in list(self.nodes.values()):
            self._dial(node, delay_s=0)
        for folder in self._workers.folders:
            self._start_thread(self._follow, read_announced, folder, _FOLDER_INTERVAL_S)
        for name in self._workers.dns_names:
            self._start_thread(self._follow, look_up, name, _DNS_INTERVAL_S)

    def statuses(self) -> tuple[NodeStatus, ...]:
        """Returns the same object until something changes."""
        if self._statuses is None:
            self._statuses = tuple(node.status for node in self.nodes.values())
        return self._statuses

    def update(self, node: WantedNode, **changes: Any) -> None:
        node.status, self._statuses = replace(node.status, **changes), None

    def _add(self, address: Address, listed: bool) -> WantedNode:
        name = str(address)
        node = self.nodes[name] = WantedNode(name, lambda: address, NodeStatus(name, listed))
        self._statuses = None
        return node

    def _start_thread(self, target: Callable[..., None], *args: object) -> None:
        thread = threading.Thread(target=target, args=args, name="rpcloader-dial", daemon=True)
        self._threads = [other for other in self._threads if other.is_alive()] + [thread]
        thread.start()

    def _dial(self, node: WantedNode, delay_s: float) -> None:
        self._start_thread(self._keep_dialing, node, delay_s)

    def _keep_dialing(self, node: WantedNode, delay_s: float) -> None:
        while not self._stop.wait(delay_s) and node.wanted:
            delay_s = min(_MAX_RETRY_S, max(_FIRST_RETRY_S, delay_s * 1.5))
            try:
                connection = self._dialer.dial(node.locate())
            except (AuthenticationError, VersionMismatchError) as refusal:
                self._post(self._failed, node, str(refusal), type(refusal)(str(refusal)))
                delay_s = _RETRY_AFTER_REFUSAL_S
            except (NodeUnavailableError, OSError, zmq.ZMQError) as error:
                self._post(self._failed, node, str(error), None)
            else:
                self._post(self._connected, node, connection)
                return
        self._post(self._gave_up, node)

    def _failed(self, node: WantedNode, state: str, refusal: RpcLoaderError | None) -> None:
        if state != node.status.state:
            logger.info("can't reach %s: %s", node.name, state)
            self.update(node, tried=True, state=state, refusal=refusal)

    def _connected(self, node: WantedNode, connection: Connection) -> None:
        if self._stop.is_set():
            connection.close()
            return
        self.update(node, connected=True, tried=True, state="connected", refusal=None)
        self._on_connected(node, connection)

    def _gave_up(self, node: WantedNode) -> None:
        if not self._stop.is_set():
            self._redial_or_forget(node)

    def lost(self, node: WantedNode, reason: str) -> None:
        self.update(node, connected=False, state=reason)
        self._redial_or_forget(node)

    def _redial_or_forget(self, node: WantedNode) -> None:
        if node.wanted:
            self._dial(node, _FIRST_RETRY_S)
        else:
            del self.nodes[node.name]
            self._statuses = None

    def _follow(self, read: Callable[[Any], list[Address]], source: object, pause_s: float) -> None:
        """Polls a folder or a DNS name. This has a thread of its own, as either can block."""
        known: list[Address] | None = None
        while True:
            try:
                found = read(source)
            except (ValueError, OSError) as error:
                self._warn(f"can't read the list of nodes: {error}")
                found = known or []
            if found != known:
                known = found
                self._post(self._announced, source, found)
            if self._stop.wait(pause_s):
                return

    def _announced(self, source: object, found: list[Address]) -> None:
        if self._stop.is_set():
            return
        self._found[source] = found
        addresses = {address for each in self._found.values() for address in each}
        names = set(map(str, addresses))
        for node in self.nodes.values():
            # A node that is connected stays until it says goodbye, whatever the folder shows.
            node.wanted = node.status.listed or node.name in names
        for address in sorted(addresses):
            if str(address) not in self.nodes:
                self._dial(self._add(address, listed=False), delay_s=0)
        sources = {*self._workers.folders, *self._workers.dns_names}
        self.folders_read = self._found.keys() == sources

    def join_threads(self, limit_s: float) -> None:
        """Waits up to `limit_s`. A thread stuck in a name lookup or a mount holds no socket."""
        deadline = time.monotonic() + limit_s
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))
