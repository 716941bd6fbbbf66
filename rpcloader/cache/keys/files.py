"""Stamps, which tell whether the files behind a result have changed."""

import hashlib
import os
import stat
import time
from collections.abc import Collection
from itertools import islice
from typing import NamedTuple

# Before a name, makes it an environment variable's. No path has this character.
VARIABLE = "\0"
_MAX_PATH_CHARACTERS = 4096
_MAX_FILES_IN_FOLDER = 2048
# A second change within one tick of the file system's clock leaves a file's time as it is.
_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_000_000_000
# Taken now, or a recording would note each stamp as a read, without end.
_stat, _environ = os.stat, vars(os.environ)["_data"]


class Stamp(NamedTuple):
    """Differs once a file has changed. It has no inode, which FUSE and reboots renumber."""

    is_folder: bool
    size: int
    modified_ns: int
    # Unlike that, this can't be set back, as `cp -p` and `tar` do.
    changed_ns: int
    # Where a relative path or a link leads, or a digest of a variable's value.
    target: str


# None for a path that names nothing.
Stamps = dict[str, Stamp | None]


def stamp_of(path: str) -> Stamp | None:
    if not 0 < len(path) <= _MAX_PATH_CHARACTERS:
        return None
    if path[0] == VARIABLE:
        value = _environ.get(os.fsencode(path[1:]))
        return None if value is None else Stamp(False, 0, 0, 0, hashlib.sha256(value).hexdigest())
    if path[0] == "~":
        path = os.path.expanduser(path)
    try:
        found = os.lstat(path)
        if stat.S_ISLNK(found.st_mode):
            found, target = _stat(path), os.path.realpath(path)
        else:
            target = "" if path[0] == os.sep else os.getcwd()
    except (OSError, ValueError):
        return None  # Most strings are not paths.
    if not (stat.S_ISREG(found.st_mode) or stat.S_ISDIR(found.st_mode)):
        return None
    is_folder = stat.S_ISDIR(found.st_mode)
    return Stamp(is_folder, found.st_size, found.st_mtime_ns, found.st_ctime_ns, target)


def are_unchanged(stamps: Stamps) -> bool:
    return all(stamp_of(path) == stamp for path, stamp in stamps.items())


def are_settled(stamps: Stamps, since_ns: int) -> bool:
    """Whether any change to them after that time is sure to show."""
    now_ns = time.time_ns()
    for stamp in filter(None, stamps.values()):
        tick_ns = _TICK_NS if stamp.changed_ns % 10**9 else _COARSE_TICK_NS
        if since_ns - tick_ns < stamp.changed_ns < now_ns + tick_ns:
            return False
    return True


def in_folders(named: Stamps, unless: Collection[str]) -> Stamps:
    """The files in the folders among these, such as a series of slices that native code reads.

    A folder that holds any of `unless` is left out.
    """
    found: Stamps = {}
    for folder, stamp in named.items():
        start = os.path.join(os.path.abspath(folder), "")
        if any(os.path.abspath(path).startswith(start) for path in unless):
            continue
        if stamp and stamp.is_folder and os.access(folder, os.R_OK):
            with os.scandir(folder) as listing:
                entries = list(islice(listing, _MAX_FILES_IN_FOLDER + 1))
            if len(entries) <= _MAX_FILES_IN_FOLDER:
                found |= {entry.path: stamp_of(entry.path) for entry in entries if entry.is_file()}
    return found
