"""Notices that synced files have changed on the trainer, where hosts keep their first copy."""

import ctypes
import fnmatch
import hashlib
import os
import re
import stat
import struct
import threading
import weakref
from collections.abc import Iterable
from typing import NamedTuple

# Up to this many files are looked at one by one, which also shows what inotify misses: writes by
# another machine, or through a memory map that is still open.
_FEW_FILES = 20_000
# What a program or its author writes into a project, and no dataset reads. These may change in a
# synced folder that holds the working folder. docs/ssh.md sends users here for the list.
_OUTPUTS = re.compile(
    "|".join(
        map(
            fnmatch.translate,
            [
                *("logs", "*_logs", "runs", "wandb", "mlruns", "*.log", "*.out", "*.tfevents.*"),
                *("checkpoint*", "ckpt*", "*.ckpt", "model*.pt", "best*.pt", "last*.pt"),
                *("model*.pth", "best*.pth", "last*.pth"),
                *("*.py", "*.ipynb", "__pycache__", ".git", ".ipynb_checkpoints", ".*.sw?"),
            ],
        )
    )
)
# IN_MODIFY, IN_ATTRIB, IN_CLOSE_WRITE, and all moves, creations and deletions.
_EVENTS = 0xFCE
_EVENT = struct.Struct("iIII")


class _Contents(NamedTuple):
    """A summary of one file, or of one folder's own entries. A full list would be too large."""

    # A digest of the names, sizes and modification times, which are what rsync compares too.
    digest: int
    files: int
    # When the latest change to a file was, and which file that was.
    latest: tuple[int, str]
    # The subfolders, apart from those that hold a project's outputs.
    folders: list[str]
    has_linked_files: bool


def _look_at(path: str, is_project: bool) -> _Contents:
    try:
        names = os.listdir(path)
        paths = [os.path.join(path, n) for n in names if not (is_project and _OUTPUTS.match(n))]
    except (NotADirectoryError, FileNotFoundError, PermissionError):
        paths = [path]
    digest, files, latest, folders, has_linked_files = 0, 0, (0, ""), [], False
    for each in paths:
        try:
            info = os.lstat(each)
            if stat.S_ISLNK(info.st_mode):
                info = os.stat(each)
                has_linked_files |= stat.S_ISREG(info.st_mode)
        except OSError:
            continue  # The entry has gone or is a broken link. The digest shows if that is new.
        if stat.S_ISDIR(info.st_mode):
            folders.append(each)
            facts = each
        elif stat.S_ISREG(info.st_mode):
            files, latest = files + 1, max(latest, (info.st_ctime_ns, each))
            facts = f"{each} {info.st_size} {info.st_mtime_ns}"
        else:
            continue
        digest ^= int.from_bytes(hashlib.blake2b(os.fsencode(facts), digest_size=8).digest(), "big")
    return _Contents(digest, files, latest, folders, has_linked_files)


class _Inotify:
    """Tells which paths need no second look."""

    def __init__(self) -> None:
        self._libc, self._pid = ctypes.CDLL(None), os.getpid()
        self._descriptor = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._watches: dict[str, int] = {}
        if self._descriptor >= 0:
            weakref.finalize(self, os.close, self._descriptor)

    def watch(self, path: str) -> None:
        # The kernel limits the number of watches. A path without one never counts as untouched.
        watch = self._libc.inotify_add_watch(self._descriptor, os.fsencode(path), _EVENTS)
        if watch >= 0:
            self._watches[path] = watch

    def untouched(self) -> set[str]:
        """Returns the paths that have had no event since the last call."""
        if not self._watches or self._pid != os.getpid():  # A fork must leave the events alone.
            return set()
        touched = set()
        while True:
            try:
                events, at = os.read(self._descriptor, 1 << 16), 0
            except BlockingIOError:
                break
            while at < len(events):
                watch, kind, _, name_bytes = _EVENT.unpack_from(events, at)
                touched.add(watch)
                if kind & 0xCC00:  # A watched path was deleted or moved, or events were lost.
                    self._watches = {}
                at += _EVENT.size + name_bytes
        return {path for path, watch in self._watches.items() if watch not in touched}


class SyncedFiles:
    """The state of the synced files at one moment, which must be before any host copies them."""

    def __init__(self, paths: Iterable[str], uses_inotify: bool = True) -> None:
        self._inotify = _Inotify() if uses_inotify else None
        self._first: dict[tuple[str, bool], _Contents] = {}
        self._change: str | None = None
        self._lock = threading.Lock()
        for root in paths:
            real = os.path.realpath(root)
            self._record(root, is_project=os.path.commonpath([real, os.getcwd()]) == real)
        if sum(each.files for each in self._first.values()) <= _FEW_FILES:
            self._inotify = None
        digests = sorted(each.digest for each in self._first.values())
        # The version is equal in processes that have seen the same files.
        self.version = hashlib.sha256(repr(digests).encode()).hexdigest()[:16]

    def _record(self, root: str, is_project: bool) -> None:
        waiting, seen = [root], set()
        while waiting:
            path = waiting.pop()
            if (real := os.path.realpath(path)) not in seen:  # Links may form a loop.
                seen.add(real)
                if self._inotify:
                    self._inotify.watch(path)
                contents = self._first[path, is_project] = _look_at(path, is_project)
                waiting += sorted(contents.folders)

    def change(self) -> str | None:
        """Names a changed file, or a folder that has lost one. Later calls give the same answer."""
        with self._lock:
            if self._change is None:
                # If this look is interrupted, the events that it has taken are lost.
                inotify, self._inotify = self._inotify, None
                self._change = self._find_change(inotify.untouched() if inotify else set())
                self._inotify = inotify
            return self._change

    def _find_change(self, untouched: set[str]) -> str | None:
        for (path, is_project), first in self._first.items():
            if path in untouched and not first.has_linked_files:
                continue
            now = _look_at(path, is_project)
            if now.digest != first.digest:
                if now.latest > first.latest:
                    return now.latest[1]
                return min(set(now.folders) ^ set(first.folders), default=path)
        return None
