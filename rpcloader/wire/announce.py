"""Discovery through a shared folder: launchers announce themselves in it, and trainers read it.

An entry is an empty file named `HOST_PORT_TOKEN.rpcloader`, and its modification time is its
heartbeat. With the address in the name, an entry can't be half-written and a reader opens no
file. With a random token, a launcher can't remove the entry of a successor on its address.
"""

import errno
import logging
import os
import re
import secrets
import stat
import time
from pathlib import Path
from urllib.parse import quote, unquote

from rpcloader.wire.addresses import Address, checked_address, read_host_file

logger = logging.getLogger(__name__)

REFRESH_INTERVAL_S = 10.0
# Clocks differ and NFS caches attributes. Taking a dead node for live costs a failed connection.
STALE_AFTER_S = 600.0

_ENTRY_NAME = re.compile(r"(?P<host>.+)_(?P<port>[0-9]{1,5})_[0-9a-f]{16}\.rpcloader")
_GONE = {errno.ENOENT, errno.ESTALE}


class Announcement:
    """A launcher's entry in `folder`, from now until `withdraw()`."""

    def __init__(self, folder: Path, address: Address) -> None:
        try:
            host, port = checked_address(*address)
        except ValueError as error:
            raise ValueError(f"can't announce {address}: {error}") from None
        name = f"{quote(host, safe='')}_{port}_{secrets.token_hex(8)}.rpcloader"
        self._path = folder.absolute() / name
        self._withdrawn = False
        self._failing = False
        self._publish()

    def refresh(self) -> None:
        """Show that the launcher lives. A failure is logged: it must not stop a serving node."""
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
        """Remove the entry. If that fails it is logged, and the entry goes stale by itself."""
        if self._withdrawn:
            return
        self._withdrawn = True
        try:
            self._path.unlink(missing_ok=True)
        except OSError as error:
            logger.warning("can't withdraw the announcement %s: %s", self._path, error)

    def _publish(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.touch()


def read_announced(path: Path) -> list[Address]:
    """The live nodes in the folder `path`, sorted, or those in it if it is a host file.

    Raises ValueError for a bad host file, or a folder that exists but can't be read.
    """
    oldest_live_mtime = time.time() - STALE_AFTER_S
    try:
        with os.scandir(path) as entries:
            found = {_live_address(entry, oldest_live_mtime) for entry in entries}
    except NotADirectoryError:
        return _read_late_host_file(path)
    except OSError as error:
        if error.errno in _GONE:
            return []
        raise ValueError(
            f"can't read the announce folder {path}: {error.strerror}; "
            "check its path and permissions"
        ) from error
    return sorted(address for address in found if address is not None)


def _live_address(entry: os.DirEntry[str], oldest_live_mtime: float) -> Address | None:
    name = _ENTRY_NAME.fullmatch(entry.name)
    if name is None:
        return None
    try:
        status = entry.stat(follow_symlinks=False)
    except OSError as error:
        if error.errno in _GONE:  # Withdrawn since the listing.
            return None
        raise
    if not stat.S_ISREG(status.st_mode) or status.st_size or status.st_mtime < oldest_live_mtime:
        return None
    try:
        return checked_address(unquote(name["host"]), int(name["port"]))
    except ValueError as error:
        logger.debug("ignoring %r: %s", entry.path, error)
        return None


def _read_late_host_file(path: Path) -> list[Address]:
    listed = read_host_file(path)
    if listed.local is not None or listed.folders:
        raise ValueError(
            f"the host file {path} appeared after the start, too late to name 'local' or a "
            "folder; write it beforehand, or name those in workers"
        )
    return list(listed.addresses)
