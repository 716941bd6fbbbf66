"""The supervisor's side of shared memory: regions for results, and files for uploads."""

import mmap
import os
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from rpcloader.node.shared import commands
from rpcloader.node.shared.posix import anonymous_file, resize_anonymous_file
from rpcloader.node.supervisor.children import ChildProcess

SPARE_LIFETIME_S = 3.0
ByteRange = tuple[int, int]


@dataclass(eq=False)
class SharedRegion:
    """A worker's anonymous file, which is lent to that worker, holds a result, or is spare."""

    owner: ChildProcess
    number: int
    fd: int
    size: int = 0

    def close(self) -> None:
        """Closes the file without truncating it, as the kernel may still be sending its pages."""
        os.close(self.fd)
        if self.owner.alive:
            self.owner.send(commands.DropRegion(self.number))


class SpareRegions:
    """Regions whose results have been released, kept a moment for their workers to fill again."""

    def __init__(self) -> None:
        self.bytes = 0
        self._since: OrderedDict[SharedRegion, float] = OrderedDict()
        self._by_owner: dict[ChildProcess, list[SharedRegion]] = {}

    def put(self, region: SharedRegion, now: float) -> None:
        if not region.owner.alive:
            region.close()
            return
        self.bytes += region.size
        self._since[region] = now
        self._by_owner.setdefault(region.owner, []).append(region)

    def take(self, owner: ChildProcess) -> SharedRegion | None:
        regions = self._by_owner.get(owner)
        return self._remove(regions[-1]) if regions else None

    def trim(self, room_bytes: int, now: float) -> None:
        while self._since:
            oldest, since = next(iter(self._since.items()))
            if self.bytes <= room_bytes and now - since < SPARE_LIFETIME_S:
                return
            self._remove(oldest).close()

    def forget(self, owner: ChildProcess) -> None:
        while region := self.take(owner):
            region.close()

    def _remove(self, region: SharedRegion) -> SharedRegion:
        self.bytes -= region.size
        del self._since[region]
        self._by_owner[region.owner].remove(region)
        if not self._by_owner[region.owner]:
            del self._by_owner[region.owner]
        return region


class UploadFile:
    """An anonymous file that an upload is received into, and that a child process then reads."""

    def __init__(self, size: int) -> None:
        self.size = max(1, size)
        self.fd = anonymous_file()
        try:
            resize_anonymous_file(self.fd, self.size)
            self.view = memoryview(mmap.mmap(self.fd, self.size))
        except BaseException:
            os.close(self.fd)
            raise

    def close(self) -> None:
        os.close(self.fd)
        self.view = memoryview(b"")


class Upload:
    """A large request. Its pickle and its buffers arrive apart, and may take different routes."""

    def __init__(self, sizes: commands.UploadedPayload, file: UploadFile) -> None:
        self.sizes, self.file = sizes, file
        self._parts_missing = 2
        self._waiter: Callable[[], None] | None = None

    @property
    def complete(self) -> bool:
        return not self._parts_missing

    def part_arrived(self) -> None:
        self._parts_missing -= 1
        if self.complete and self._waiter:
            waiter, self._waiter = self._waiter, None
            waiter()

    def when_complete(self, waiter: Callable[[], None]) -> None:
        if self.complete:
            waiter()
        else:
            self._waiter = waiter
