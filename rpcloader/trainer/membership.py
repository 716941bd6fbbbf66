"""Which nodes a pool wants, and the threads that keep trying to reach those that it lacks."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import zmq

from rpcloader.errors import (
    AuthenticationError,
    NodeUnavailableError,
    RpcLoaderError,
    VersionMismatchError,
)
from rpcloader.trainer.dial import Connection, Dialer
from rpcloader.trainer.local import LocalNode
from rpcloader.wire.addresses import Address, WorkerList
from rpcloader.wire.announce import read_announced

logger = logging.getLogger(__name__)

_FOLDER_INTERVAL_S = 0.5
_FIRST_RETRY_S = 0.1
_MAX_RETRY_S = 1.0
_RETRY_AFTER_REFUSAL_S = 5.0
_LOCAL = "local"


@dataclass(eq=False)
class Member:
    name: str
    locate: Callable[[], Address]
    # Named by the user, rather than found in a folder.
    listed: bool
    wanted: bool = True
    connected: bool = False
    tried: bool = False
    state: str = "connecting"
    refusal: RpcLoaderError | None = None


class Membership:
    """Its methods run on the I/O thread, to which its own threads report through `post`."""

    def __init__(
        self,
        workers: WorkerList,
        local: LocalNode | None,
        dialer: Dialer,
        stop: threading.Event,
        post: Callable[..., None],
        on_connected: Callable[[Member, Connection], None],
        on_change: Callable[[], None],
        warn: Callable[[str], None],
    ) -> None:
        self.members: dict[str, Member] = {}
        self.folders_read = not workers.folders
        self._workers, self._dialer, self._stop = workers, dialer, stop
        self._post, self._on_connected, self._on_change = post, on_connected, on_change
        self._warn = warn
        self._threads: list[threading.Thread] = []
        for address in workers.addresses:
            self._add(address, listed=True)
        if local:
            self.members[_LOCAL] = Member(_LOCAL, local.running_at, listed=True)

    def start(self) -> None:
        for member in list(self.members.values()):
            self._dial(member, delay_s=0)
        if self._workers.folders:
            self._start_thread(self._follow_folders)

    def _add(self, address: Address, listed: bool) -> Member:
        member = self.members[str(address)] = Member(str(address), lambda: address, listed)
        return member

    def _start_thread(self, target: Callable[..., None], *args: object) -> None:
        thread = threading.Thread(target=target, args=args, name="rpcloader-dial", daemon=True)
        self._threads = [other for other in self._threads if other.is_alive()] + [thread]
        thread.start()

    def _dial(self, member: Member, delay_s: float) -> None:
        self._start_thread(self._keep_dialing, member, delay_s)

    def _keep_dialing(self, member: Member, delay_s: float) -> None:
        while not self._stop.wait(delay_s) and member.wanted:
            delay_s = min(_MAX_RETRY_S, max(_FIRST_RETRY_S, delay_s * 1.5))
            try:
                connection = self._dialer.dial(member.locate())
            except (AuthenticationError, VersionMismatchError) as refusal:
                self._post(self._failed, member, str(refusal), type(refusal)(str(refusal)))
                delay_s = _RETRY_AFTER_REFUSAL_S
            except (NodeUnavailableError, OSError, zmq.ZMQError) as error:
                self._post(self._failed, member, str(error), None)
            else:
                self._post(self._connected, member, connection)
                return
        self._post(self._gave_up, member)

    def _failed(self, member: Member, state: str, refusal: RpcLoaderError | None) -> None:
        if state != member.state:
            logger.info("can't reach %s: %s", member.name, state)
        member.tried, member.state, member.refusal = True, state, refusal
        self._on_change()

    def _connected(self, member: Member, connection: Connection) -> None:
        member.refusal = None
        if self._stop.is_set():
            connection.close()
            return
        member.connected, member.state = True, "connected"
        self._on_connected(member, connection)
        member.tried = True

    def _gave_up(self, member: Member) -> None:
        if not self._stop.is_set():
            self._redial_or_forget(member)

    def lost(self, member: Member, reason: str) -> None:
        member.connected, member.state = False, reason
        self._redial_or_forget(member)

    def _redial_or_forget(self, member: Member) -> None:
        if member.wanted:
            self._dial(member, _FIRST_RETRY_S)
        else:
            del self.members[member.name]

    def _follow_folders(self) -> None:
        """On a thread of its own, because a network file system can block."""
        known: set[Address] | None = None
        while True:
            try:
                found = {entry for path in self._workers.folders for entry in read_announced(path)}
            except (ValueError, OSError) as error:
                self._warn(f"can't read the list of nodes: {error}")
                found = known or set()
            if found != known:
                known = found
                self._post(self._announced, found)
            if self._stop.wait(_FOLDER_INTERVAL_S):
                return

    def _announced(self, addresses: set[Address]) -> None:
        if self._stop.is_set():
            return
        names = set(map(str, addresses))
        for member in self.members.values():
            # One that is connected stays until it says goodbye, whatever the folder shows.
            member.wanted = member.listed or member.name in names
        for address in sorted(addresses):
            if str(address) not in self.members:
                self._dial(self._add(address, listed=False), delay_s=0)
        self.folders_read = True
        self._on_change()

    def join_threads(self, limit_s: float) -> None:
        """One may be stuck in a name lookup or on a file system, but it holds no socket then."""
        deadline = time.monotonic() + limit_s
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))
