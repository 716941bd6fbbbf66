"""Stamps, which tell whether the files and environment variables behind a result have changed."""

import hashlib
import os
import stat
import time
from typing import NamedTuple

# Prefixes for inputs other than a file's contents. No path has a null character.
VARIABLE, EXISTENCE = "\0$", "\0?"
# This name stands for the list of all environment variables' names.
VARIABLE_NAMES = "\0*"
# The functions of `os` that look at a file and raise no audit event.
FILE_LOOKUPS = ("stat", "lstat", "access", "readlink")
_MAX_PATH_CHARACTERS = 4096
# A second change within one tick of the file system's clock leaves a file's time as it is.
_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_000_000_000
# A recording replaces these functions in `os`, and taking a stamp must not count as an input.
_stat, _lstat, _access, _readlink = os.stat, os.lstat, os.access, os.readlink
_getcwd = os.getcwd
_environ = vars(os.environ)["_data"]


class Stamp(NamedTuple):
    """A mark that changes with a file. It has no inode, which FUSE and reboots renumber."""

    kind: int
    size: int = 0
    modified_ns: int = 0
    # `cp -p` and `tar` set the time of modification back, but can't set back the time of change.
    changed_ns: int = 0
    # Where a link or a relative path leads, or a digest of a variable's value.
    target: str = ""


# The stamp is None for a path that names nothing, and for a variable that is not set.
Stamps = dict[str, Stamp | None]


def stamp_of(name: str) -> Stamp | None:
    if name == VARIABLE_NAMES:
        return Stamp(0, target=hashlib.sha256(b"=".join(sorted(_environ))).hexdigest())
    if name.startswith(VARIABLE):
        value = _environ.get(os.fsencode(name.removeprefix(VARIABLE)))
        return None if value is None else Stamp(0, target=hashlib.sha256(value).hexdigest())
    path = name.removeprefix(EXISTENCE)
    if not 0 < len(path) <= _MAX_PATH_CHARACTERS:
        return None
    try:
        path = os.path.expanduser(path) if path[0] == "~" else path
        found, target = _lstat(path), "" if path[0] == os.sep else _getcwd()
        if stat.S_ISLNK(found.st_mode):
            target += _readlink(path)
            found = _stat(path) if _access(path, os.F_OK) else found
    except (OSError, ValueError):
        return None  # Most strings are not paths.
    kind = stat.S_IFMT(found.st_mode)
    if name.startswith(EXISTENCE) or kind not in (stat.S_IFREG, stat.S_IFDIR):
        return Stamp(kind, target=target)
    return Stamp(kind, found.st_size, found.st_mtime_ns, found.st_ctime_ns, target)


def are_unchanged(stamps: Stamps) -> bool:
    return all(stamp_of(path) == stamp for path, stamp in stamps.items())


def are_settled(stamps: Stamps, since_ns: int) -> bool:
    """Whether every change to these files after `since_ns` is sure to show in their stamps."""
    now_ns = time.time_ns()
    for stamp in filter(None, stamps.values()):
        tick_ns = _TICK_NS if stamp.changed_ns % 10**9 else _COARSE_TICK_NS
        if since_ns - tick_ns < stamp.changed_ns < now_ns + tick_ns:
            return False
    return True
