"""Finds nodes that come and go, by a DNS name or in a folder where they announce themselves.

An entry is an empty file named `HOST_PORT_TOKEN.rpcloader`, and its modification time is its
heartbeat. With the address in the name, an entry can't be half-written and a reader opens no
file. With a random token, a launcher can't remove the entry of a successor on its address.
"""

import errno
import logging
import os
import re
import secrets
import socket
import stat
import threading
import time
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from rpcloader.net.addresses import Address, checked_address, read_host_file

logger = logging.getLogger(__name__)

REFRESH_INTERVAL_S = 10.0
# This is long because clocks differ and NFS caches attributes. Taking a dead node for a live one
# costs only a failed connection.
STALE_AFTER_S = 600.0
_WITHDRAW_WAIT_S = 5.0

_ENTRY_NAME = re.compile(r"(?P<host>.+)_(?P<port>[0-9]{1,5})_[0-9a-f]{16}\.rpcloader")
_GONE = {errno.ENOENT, errno.ESTALE}


class _Entry(NamedTuple):
    address: Address
    mtime: float


class Announcement:
    """A launcher's entry in `folder`, from now until `withdraw()`."""

    def __init__(self, folder: Path, address: Address, by_own_clock: bool = False) -> None:
        """With `by_own_clock`, the entry gets this machine's time and not the file server's."""
        try:
            host, port = checked_address(*address)
        except ValueError as error:
            raise ValueError(f"can't announce {address}: {error}") from None
        name = f"{quote(host, safe='')}_{port}_{secrets.token_hex(8)}.rpcloader"
        self._path = folder.absolute() / name
        self._by_own_clock = by_own_clock
        self._withdrawn = False
        self._failing = False
        self._publish()

    def refresh(self) -> None:
        """Shows that the launcher is alive. A failure is only logged, as the node must serve on."""
        if self._withdrawn:
            return
        try:
            self._publish()
        except OSError as error:
            if not self._failing:
                logger.warning(
                    "can't refresh the announcement in %s, so trainers may not find this node: "
                    "%s. Still trying.",
                    self._path.parent,
                    error,
                )
            self._failing = True
        else:
            self._failing = False

    def withdraw(self) -> None:
        """Removes the entry. A failure is only logged, and the entry then goes stale by itself."""
        if self._withdrawn:
            return
        self._withdrawn = True
        try:
            self._path.unlink(missing_ok=True)
        except OSError as error:
            logger.warning("can't withdraw the announcement %s: %s", self._path, error)

    def sweep(self) -> None:
        """Removes the stale entries that killed launchers have left.

        Their age is measured against our own entry, and so by the file server's clock. If a
        launcher was only suspended, its next refresh puts its entry back.
        """
        try:
            oldest_live_mtime = self._path.stat().st_mtime - STALE_AFTER_S
            with os.scandir(self._path.parent) as entries:
                for entry in entries:
                    if (found := _read_entry(entry)) and found.mtime < oldest_live_mtime:
                        _remove_stale(entry.path)
        except OSError as error:
            logger.info("can't clear stale entries from %s: %s", self._path.parent, error)

    def _publish(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.touch()
        if self._by_own_clock:
            os.utime(self._path, (time.time(),) * 2)


class Announcer:
    """Refreshes an announcement on a thread of its own, since a network file system can block."""

    def __init__(self, announcement: Announcement) -> None:
        self._announcement = announcement
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="rpcloader-announce", daemon=True)
        self._thread.start()

    def withdraw_soon(self) -> None:
        self._stop.set()

    def close(self) -> None:
        self.withdraw_soon()
        self._thread.join(_WITHDRAW_WAIT_S)
        if self._thread.is_alive():
            logger.warning("the announce folder doesn't answer; this node's entry will go stale")

    def _run(self) -> None:
        self._announcement.sweep()
        while not self._stop.wait(REFRESH_INTERVAL_S):
            self._announcement.refresh()
        self._announcement.withdraw()


def read_announced(path: Path) -> list[Address]:
    """Returns the live nodes in the folder `path`, sorted, or the nodes in a host file there.

    Raises ValueError for a bad host file, or a folder that exists but can't be read.
    """
    oldest_live_mtime = time.time() - STALE_AFTER_S
    try:
        with os.scandir(path) as entries:
            found = [_read_entry(entry) for entry in entries]
    except NotADirectoryError:
        return _read_late_host_file(path)
    except OSError as error:
        if error.errno in _GONE:
            return []
        raise ValueError(
            f"can't read the announce folder {path}: {error.strerror}; "
            "check its path and permissions"
        ) from error
    return sorted({entry.address for entry in found if entry and entry.mtime >= oldest_live_mtime})


def look_up(name: Address) -> list[Address]:
    """Returns the addresses of a DNS name, sorted. Raises ValueError if no server answers."""
    try:
        found = socket.getaddrinfo(*name, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        # This is how Kubernetes and Docker answer for a service with nothing running.
        if error.errno in (socket.EAI_NONAME, socket.EAI_NODATA):
            return []
        raise ValueError(f"can't look up {name.host}: {error.strerror}") from error
    # A node with addresses of both families would otherwise count twice.
    chosen = [entry for entry in found if entry[0] == socket.AF_INET] or found
    return sorted({Address(str(entry[4][0]), name.port) for entry in chosen})


def _read_entry(entry: os.DirEntry[str]) -> _Entry | None:
    """Returns None for any file that a launcher did not make."""
    name = _ENTRY_NAME.fullmatch(entry.name)
    if name is None:
        return None
    try:
        status = entry.stat(follow_symlinks=False)
    except OSError as error:
        if error.errno in _GONE:  # The entry was withdrawn after the listing.
            return None
        raise
    if not stat.S_ISREG(status.st_mode) or status.st_size:
        return None
    try:
        return _Entry(checked_address(unquote(name["host"]), int(name["port"])), status.st_mtime)
    except ValueError as error:
        logger.debug("ignoring %r: %s", entry.path, error)
        return None


def _remove_stale(path: str) -> None:
    try:
        os.unlink(path)
    except OSError as error:  # The entry is another user's, or another launcher has removed it.
        logger.debug("can't remove the stale entry %r: %s", path, error)


def _read_late_host_file(path: Path) -> list[Address]:
    listed = read_host_file(path)
    if listed.local is not None or listed.inline or listed.may_grow:
        raise ValueError(
            f"the host file {path} appeared after the start, too late to name 'local', a "
            "folder or a DNS name; write it beforehand, or name those in workers"
        )
    return list(listed.addresses)
