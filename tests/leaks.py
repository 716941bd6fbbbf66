"""Finds the threads and descriptors that a test has left behind."""

import contextlib
import gc
import os
import threading
from pathlib import Path

import psutil

from tests.nodes import wait_until


def threads():
    # tqdm keeps one from its first progress bar on.
    return {t for t in threading.enumerate() if t.name != "tqdm_monitor"}


def pools_threads():
    return {t for t in threading.enumerate() if t.name in ("rpcloader-io", "rpcloader-dial")}


def descriptors():
    """This process's, apart from files and Unix sockets that have a name. torch keeps one."""
    named = {c.fd for c in psutil.Process().net_connections("unix") if c.laddr}
    return {
        (number, target)
        for number, target in open_in("self")
        if target.startswith(("socket:", "anon_inode:", "pipe:")) or target.endswith("(deleted)")
        if number not in named
    }


def childrens_streams():
    """Our ends of the pipes and logs of running children, such as the shared launchers."""
    theirs = set()
    for child in psutil.Process().children():
        with contextlib.suppress(FileNotFoundError, PermissionError):  # It has ended.
            theirs.update(target for _, target in open_in(child.pid))
    return {
        (number, target)
        for number, target in open_in("self")
        if target in theirs and not target.startswith(("socket:", "anon_inode:", "/memfd:"))
    }


def open_in(pid):
    """Each of a process's descriptors, and what it points to."""
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # Closed since, as the listing's own is.
            yield int(link.name), os.readlink(link)


@contextlib.contextmanager
def no_new(find, excused=set):
    def left():
        new = find() - before
        return new and new - excused()

    before = find()
    yield
    if left():
        with contextlib.suppress(AssertionError):  # The one below says what is left.
            wait_until(lambda: gc.collect() is not None and not left(), 10)
        remaining = left()
        assert not remaining, f"left behind: {remaining}"
