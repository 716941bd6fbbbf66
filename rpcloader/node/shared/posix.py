"""The operating system's part in a node: anonymous files, signals, and ties between processes."""

import contextlib
import ctypes
import errno
import fcntl
import os
import resource
import select
import signal
import stat
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

from rpcloader.errors import RpcLoaderError, RpcLoaderWarning

# Schedulers and terminals send these to every process of a job. Only the supervisor acts on them.
JOB_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_CHILD_SUBREAPER = 36
_MFD_CLOEXEC = 1
_FALLOC_FL_KEEP_SIZE, _FALLOC_FL_PUNCH_HOLE = 1, 2
_MADV_COLLAPSE = 25
_DESCRIPTORS, _THREADS = "/proc/self/fd", "/proc/self/task"
_libc = ctypes.CDLL(None, use_errno=True)


def anonymous_file(name: bytes = b"rpcloader") -> int:
    """Returns a new file in memory. It is not in /dev/shm, which is tiny in containers."""
    # We call libc, because conda's Pythons are built without os.memfd_create.
    if memfd_create := getattr(_libc, "memfd_create", None):
        descriptor: int = memfd_create(name, _MFD_CLOEXEC)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return descriptor
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def max_file_bytes() -> int:
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def resize_anonymous_file(fd: int, size: int) -> None:
    """Resizes the file, with a clear error if `ulimit -f` forbids it, as it can for memory too."""
    try:
        os.ftruncate(fd, size)
    except OSError as error:
        if error.errno != errno.EFBIG:
            raise
        raise RpcLoaderError(
            f"a batch or a dataset of {size:,} bytes or more is above this node's `ulimit -f` "
            f"({max_file_bytes():,} bytes), which also applies to shared "
            "memory. Raise the limit where the launcher starts, or make the data smaller."
        ) from None


def punch_hole(fd: int, offset: int, size: int) -> None:
    """Frees the memory of a part of a file, which then reads as zeros."""
    mode = _FALLOC_FL_PUNCH_HOLE | _FALLOC_FL_KEEP_SIZE
    if _libc.fallocate(fd, mode, ctypes.c_int64(offset), ctypes.c_int64(size)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def is_readable(fd: int) -> bool:
    """Returns whether the descriptor has data, or has been closed at the other end."""
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(0))


def collapse_into_huge_pages() -> None:
    """Moves this process's memory into huge pages, which halves the cost of forking it.

    A fork mostly copies page tables. The kernel may decline, as Linux before 6.1 always does, and
    as any does that has no huge page free.
    """
    for mapping in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, permissions, _, _, inode, *_ = mapping.split()
        if permissions == b"rw-p" and inode == b"0":
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_COLLAPSE)


def unshare_read_offsets() -> None:
    """Reopens a forked child's files, as workers that shared an offset would read wrong samples."""
    for descriptor in map(int, os.listdir(_DESCRIPTORS)):
        path = f"{_DESCRIPTORS}/{descriptor}"
        if not os.path.lexists(path) or not stat.S_ISREG(os.fstat(descriptor).st_mode):
            continue  # A path that is gone was the listing's own descriptor.
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
        # Writers must go on sharing their offset, or they would overwrite one another.
        if flags & os.O_ACCMODE != os.O_RDONLY or flags & os.O_PATH:
            continue
        try:
            own = os.open(path, flags & ~os.O_NOFOLLOW)
        except OSError as error:
            warnings.warn(
                f"workers share their position in {os.readlink(path)}, as it can't be opened "
                f"again ({error.strerror}). Open it on first use, not in the constructor.",
                RpcLoaderWarning,
                stacklevel=1,
            )
            continue
        os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(own, descriptor, os.get_inheritable(descriptor))
        os.close(own)


def thread_names() -> dict[str, str]:
    """Returns the names of this process's threads by their ids, native threads included."""
    names = {}
    for thread in os.listdir(_THREADS):
        with contextlib.suppress(OSError):  # The thread has ended since the listing.
            names[thread] = Path(_THREADS, thread, "comm").read_text(errors="replace").strip()
    return names


def adopt_orphans() -> None:
    """Makes this process reap any template that outlives the template that forked it."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def reap() -> Iterator[tuple[int, int]]:
    """Yields the pid and exit code of each child that has ended. A signal gives a negative code."""
    while True:
        try:
            ended, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return
        if not ended:
            return
        yield ended, os.waitstatus_to_exitcode(status)


def describe_exit(code: int | None) -> str:
    if code is None:
        return "an unknown cause"
    if code >= 0:
        return f"exit code {code}"
    known = {member.value: member.name for member in signal.Signals}
    name = known.get(-code, f"signal {-code}")
    return f"{name} (out of memory?)" if -code == signal.SIGKILL else name


def die_with_lifeline(read_end: int) -> None:
    """Arranges for this process and all that it starts to end when the pipe's write end closes.

    The kernel sends the signal, so this works even while the user's code holds the GIL, and after
    the supervisor has been killed.
    """
    os.setpgid(0, 0)
    fcntl.fcntl(read_end, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(read_end, fcntl.F_SETFL, fcntl.fcntl(read_end, fcntl.F_GETFL) | os.O_ASYNC)
    if is_readable(read_end):
        os._exit(0)


def do_nothing(*_: object) -> None:
    """Ignores a signal. Unlike SIG_IGN, it isn't inherited by programs that we start."""


def survive_job_signals() -> None:
    for number in JOB_SIGNALS:
        signal.signal(number, do_nothing)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)


def obey_termination() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


class SignalPipe:
    """Turns signals that have a Python handler into bytes that a selector can wait for."""

    def __init__(self) -> None:
        self._read_end, self._write_end = os.pipe()
        os.set_blocking(self._write_end, False)
        signal.set_wakeup_fd(self._write_end, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, do_nothing)

    def fileno(self) -> int:
        return self._read_end

    def read(self) -> bytes:
        return os.read(self._read_end, 4096)

    def close(self) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)
        os.close(self._read_end)
        os.close(self._write_end)


def wait_for_children(signals: SignalPipe, limit_s: float) -> None:
    deadline = time.monotonic() + limit_s
    waiting = select.poll()
    waiting.register(signals, select.POLLIN)
    while (remaining_s := deadline - time.monotonic()) > 0:
        try:
            if not os.waitpid(-1, os.WNOHANG)[0] and waiting.poll(remaining_s * 1000):
                signals.read()
        except ChildProcessError:
            return
