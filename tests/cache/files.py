"""Reads and changes files in the ways that are hardest for the cache to see."""

import ctypes
import os


def native_read(path):
    """As C code would: Python's audit events don't show it."""
    fd = ctypes.CDLL(None).open(os.fsencode(path), os.O_RDONLY)
    try:
        return os.read(fd, 100)
    finally:
        os.close(fd)


def rewrite(path, data):
    """With the same size and time, as `cp -p` may leave them."""
    was = os.stat(path)
    while os.stat(path).st_ctime_ns == was.st_ctime_ns:
        path.write_bytes(data)
        os.utime(path, ns=(was.st_atime_ns, was.st_mtime_ns))
