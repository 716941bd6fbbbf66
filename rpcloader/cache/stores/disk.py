"""The node's entries on disk: a file for each, in a folder that is the user's alone.

A file gets its name only once it is written, and ends in a checksum, since a crash of the machine
can still leave it torn. A file's modification time is that of its last use. All paths start from
the folder's descriptor, so nobody can put another folder in its place once it has been checked.
"""

import contextlib
import math
import os
import secrets
import stat
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rpcloader.cache.stores import record
from rpcloader.errors import RpcLoaderError
from rpcloader.system.vectored_io import write_at

_CHECKSUM_BYTES = 4
_SUBFOLDERS = [f"{number:02x}" for number in range(256)]
# The cache leaves a tenth of the disk's inodes to others, and a tenth of its bytes up to this many.
_MAX_RESERVE_BYTES = 32 << 30
UNFINISHED = ".part"


class StoredFile(NamedTuple):
    used_at: float
    size: int
    name: str


def open_private_folder(parent: Path) -> int:
    """Opens this user's folder in `parent`, and makes either folder if it is missing."""
    path = parent / f"rpcloader-cache-{os.geteuid()}"
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError as error:
        raise RpcLoaderError(
            f"can't keep a cache in {path}: {error.strerror}. --cache-dir needs a folder that you "
            f"can write to, in which {path.name} is not a file or a link."
        ) from error
    found = os.fstat(fd)
    if found.st_uid != os.geteuid() or stat.S_IMODE(found.st_mode) != 0o700:
        os.close(fd)
        raise RpcLoaderError(
            f"{path} must belong to you and have mode 700, because whoever can write there can "
            "run code as you. Remove it, or give --cache-dir another folder."
        )
    return fd


def _checksum(parts: Sequence[memoryview]) -> bytes:
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, zlib.crc32(len(part).to_bytes(8, "little"), checksum))
    return checksum.to_bytes(_CHECKSUM_BYTES, "little")


def _name(key: bytes) -> str:
    return f"{key[:1].hex()}/{key[1:].hex()}"


class DiskStore:
    """The entries in one folder.

    Any number of processes may use one folder, those of other launchers too.
    """

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def get(
        self, key: bytes, allocate: record.Allocate, is_fresh: record.IsFresh
    ) -> list[memoryview] | None:
        try:
            fd = os.open(_name(key), os.O_RDONLY, dir_fd=self.fd)
        except FileNotFoundError:
            return None
        try:
            end = os.fstat(fd).st_size - _CHECKSUM_BYTES
            parts = record.read(fd, 0, key, allocate, end)
            if parts is None or os.pread(fd, _CHECKSUM_BYTES, end) != _checksum(parts):
                return None
            if not is_fresh(parts):
                return None
            with contextlib.suppress(OSError):  # A disk that has turned read-only still serves.
                os.utime(fd)
            return parts
        finally:
            os.close(fd)

    def room_bytes(self) -> int:
        """Returns how many bytes may be added, which is negative once the reserve is in use."""
        disk = os.fstatvfs(self.fd)
        reserve = min(disk.f_blocks * disk.f_frsize // 10, _MAX_RESERVE_BYTES)
        return disk.f_bavail * disk.f_frsize - reserve

    def room_files(self) -> float:
        """Returns how many files may be added. Small entries use up inodes long before bytes."""
        disk = os.fstatvfs(self.fd)
        # A file system that makes inodes as it needs them, such as Btrfs, reports none.
        return disk.f_favail - disk.f_files // 10 if disk.f_files else math.inf

    def put(self, key: bytes, parts: Sequence[memoryview]) -> int:
        """Returns by how many bytes the folder has grown."""
        size, pieces = record.pack(key, parts)
        name = _name(key)
        unfinished = f"{name}.{secrets.token_hex(8)}{UNFINISHED}"
        with contextlib.suppress(FileExistsError):
            os.mkdir(os.path.dirname(name), 0o700, dir_fd=self.fd)
        fd = os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=self.fd)
        try:
            write_at(fd, 0, [*pieces, memoryview(_checksum(parts))])
            replaced = self._size_of(name)
            os.rename(unfinished, name, src_dir_fd=self.fd, dst_dir_fd=self.fd)
        except OSError:
            self.remove(unfinished)
            raise
        finally:
            os.close(fd)
        return size + _CHECKSUM_BYTES - replaced

    def _size_of(self, name: str) -> int:
        try:
            return os.stat(name, dir_fd=self.fd).st_size
        except FileNotFoundError:
            return 0

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self.fd)

    def files(self) -> Iterator[StoredFile]:
        for subfolder in _SUBFOLDERS:
            try:
                fd = os.open(subfolder, os.O_RDONLY | os.O_DIRECTORY, dir_fd=self.fd)
            except FileNotFoundError:
                continue
            try:
                for name in os.listdir(fd):
                    with contextlib.suppress(FileNotFoundError):  # It may have been renamed.
                        found = os.stat(name, dir_fd=fd)
                        yield StoredFile(found.st_mtime, found.st_size, f"{subfolder}/{name}")
            finally:
                os.close(fd)
