"""Records what a call takes from outside Python, and whether it took anything that we can't name.

Audit events and a few replaced functions show the files and environment variables that Python code
uses. Native code opens files unseen, but the kernel counts every byte that a process reads. So the
bytes that Python's file objects read are counted too, and the rest have to be accounted for.
"""

import builtins
import contextlib
import functools
import importlib
import io
import itertools
import os
import pathlib
import socket
import stat
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from rpcloader.cache.keys import files
from rpcloader.cache.keys.files import Stamps
from rpcloader.introspection.ownership import is_installed_module, is_installed_path

_NOT_DATA = ("/proc/", "/sys/")
_SOCKET, _PROCESS = "used a socket", "started another process"
_UNSEEN_EVENTS = {
    **dict.fromkeys(["socket.connect", "socket.sendto", "socket.getaddrinfo"], _SOCKET),
    **dict.fromkeys(["subprocess.Popen", "os.system", "os.posix_spawn", "os.fork"], _PROCESS),
}
_FILE_EVENTS = frozenset(["open", "os.listdir", "os.scandir", "os.mkdir"])
UNNAMED_FILE = "read bytes in native code that the files in its arguments don't account for"
# Native readers that read some bytes twice, so that no total would match, or that map a file, which
# the kernel doesn't count. Each reads only the file that is its first argument, or one that Python
# has opened.
_KNOWN_READERS = [
    ("numpy", "fromfile"),
    ("cv2", "imread"),
    ("PIL.TiffImagePlugin", "TiffImageFile._load_libtiff"),
    ("torch", "from_file"),
    ("torch", "UntypedStorage.from_file"),
    ("safetensors.torch", "safe_open"),
    ("safetensors.numpy", "safe_open"),
]
# With more files, too many totals could be explained by chance.
_MAX_NATIVE_FILES = 4
# Where `struct tcp_info` has its count of received bytes.
_TCP_BYTES_RECEIVED = slice(128, 136)


class Recording:
    """What the process read while one call was under way. Any thread may be working for it."""

    def __init__(self) -> None:
        # The files, folders and variables that were used, each as it was beforehand.
        self.stamps: Stamps = {}
        # How the call took an input that has no stamp, as words that follow "it".
        self.unseen: str | None = None
        self.created: set[str] = set()
        # For each file that was opened, the bytes that Python's file objects read from it.
        self.opened: Counter[str] = Counter()
        self.is_alone = True


class _Thread(threading.local):
    is_recording = False
    counted_bytes = 0


_thread = _Thread()
_counted_bytes = 0
_recordings: list[Recording] = []
_lock = threading.Lock()
_patches = contextlib.ExitStack()


def _after_fork() -> None:
    """Replaces the lock, which a thread that the fork lacks may have held."""
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)


def is_under_way() -> bool:
    """Whether a call is being recorded in any thread."""
    return bool(_recordings)


def is_recording() -> bool:
    return _thread.is_recording


@contextlib.contextmanager
def recording(named: Stamps) -> Iterator[Recording]:
    """Records the block's inputs. Native code may be expected to read the files in `named`."""
    _listen()
    own = Recording()
    with _lock:
        if not _recordings:
            _patch()
        _recordings.append(own)
        for each in _recordings:
            each.is_alone &= len(_recordings) == 1
    _thread.is_recording = True
    try:
        received, before = _received_by_sockets(), _uncounted_bytes()
        yield own
        after = _uncounted_bytes()
        if not _received_by_sockets() <= received:
            own.unseen = _SOCKET
        # Beside another cached call, the process's count would include that call's reads.
        scope = 0 if own.is_alone else 1
        if not (before and after):
            own.unseen = "ran on a kernel without /proc/self/io, which shows what native code reads"
        elif not _is_explained(after[scope] - before[scope], named, own):
            own.unseen = own.unseen or UNNAMED_FILE
    finally:
        _thread.is_recording = False
        with _lock:
            _recordings.remove(own)
            if not _recordings:
                _patches.close()


def note_other_call(stamps: Stamps) -> None:
    """Tells the calls under way of a cached call in this thread, which may be working for them."""
    for each in tuple(_recordings):
        each.is_alone = False
        each.stamps = stamps | each.stamps


def _is_explained(native_bytes: int, named: Stamps, seen: Recording) -> bool:
    """Whether reading some of the known files from start to end comes to exactly that many bytes.

    Any tolerance would hide a small second file, such as the mask beside an image.
    """
    if native_bytes == 0:
        return True
    ways = []
    for path, stamp in (named | {path: seen.stamps.get(path) for path in seen.opened}).items():
        if stamp and stamp.kind == stat.S_IFREG and seen.opened[path] < stamp.size:
            with contextlib.suppress(OSError):
                # Decoders often read one buffer first, to find out the format.
                first = min(stamp.size, os.stat(path).st_blksize, io.DEFAULT_BUFFER_SIZE)
                ways.append((0, stamp.size, stamp.size + first))
    totals = set(map(sum, zip(*ways, strict=True)))
    if len(ways) <= _MAX_NATIVE_FILES:
        totals = set(map(sum, itertools.product(*ways)))
    return native_bytes in totals


def _uncounted_bytes() -> list[int]:
    """Returns the process's and the thread's reads that `_count` missed, or [] without /proc."""
    found = []
    for scope in ("self", "thread-self"):
        try:
            with io.FileIO(f"/proc/{scope}/io") as file:
                text = file.read(4096)
        except OSError:
            return []
        counted = _counted_bytes if scope == "self" else _thread.counted_bytes
        found.append(int(text.split()[1]) - counted)
        _count(len(text))
    return found


def _count(size: int) -> None:
    global _counted_bytes
    _counted_bytes += size
    _thread.counted_bytes += size


def _received_by_sockets() -> set[tuple[int, bytes]]:
    """Returns how much each open TCP connection has received, which /proc's count leaves out."""
    found = set()
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # The descriptor is closed by now, or is not for TCP.
            if stat.S_ISSOCK((status := os.fstat(fd)).st_mode):
                # The subclass `socket.socket` would apply a default timeout to the descriptor.
                connection = socket.SocketType(fileno=fd)
                try:
                    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
                finally:
                    connection.detach()
                found.add((status.st_ino, info[_TCP_BYTES_RECEIVED]))
    return found


def _note(name: str) -> None:
    stamp = files.stamp_of(name)
    for each in tuple(_recordings):
        if name.removeprefix(files.EXISTENCE) not in each.created:
            each.stamps.setdefault(name, stamp)


def _note_unseen(how: str) -> None:
    for each in tuple(_recordings):
        each.unseen = how


def _data_path(path: object) -> str | None:
    """Returns the path as text, or None for a descriptor or a file of the kernel or a package."""
    text = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else None
    return None if text is None or text.startswith(_NOT_DATA) or is_installed_path(text) else text


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _recordings:
        return
    if event in _UNSEEN_EVENTS:
        _note_unseen(_UNSEEN_EVENTS[event])
    elif event in _FILE_EVENTS and (path := _data_path(arguments[0] or ".")):
        flags = arguments[2] if event == "open" else 0
        if flags & (os.O_TRUNC | os.O_EXCL) or (event == "os.mkdir" and not files.stamp_of(path)):
            for each in tuple(_recordings):
                each.created.add(path)  # What the call itself writes there is no input.
        elif event != "os.mkdir" and not flags & os.O_WRONLY:
            _note(path)
            for each in tuple(_recordings):
                each.opened[path] += 0


@functools.cache
def _listen() -> None:
    sys.addaudithook(_on_event)


def _patch() -> None:
    """Replaces the functions that raise no audit event, until the last recording ends."""
    places: list[tuple[Any, str, Any]] = [(os, name, _noting_path) for name in files.FILE_LOOKUPS]
    places += [(builtins, "open", _counting), (io, "open", _counting)]
    places += [(socket.socket, name, _noting_socket) for name in ("recv", "recv_into")]
    places.append((type(os.environ), "__getitem__", _noting_variable))
    places.append((type(os.environ), "__iter__", _noting_variable_names))
    places.append((os, "getcwd", _noting_working_folder))
    # `import_module` calls `_gcd_import`, even where a library has imported it by name.
    places.append((vars(importlib)["_bootstrap"], "_gcd_import", _noting_users_module))
    # Python 3.10's pathlib has its own copies.
    if accessor := vars(pathlib).get("_normal_accessor"):
        places += [(accessor, "stat", _noting_path), (accessor, "open", _counting)]
        places.append((accessor, "getcwd", _noting_working_folder))
    for module, dotted in _KNOWN_READERS:
        *path, name = dotted.split(".")
        owner = functools.reduce(lambda o, n: getattr(o, n, None), path, sys.modules.get(module))
        places += [(owner, name, _accounting)] if hasattr(owner, name) else []
    for owner, name, wrap in places:
        _patches.callback(setattr, owner, name, original := getattr(owner, name))
        setattr(owner, name, wrap(original))


@functools.cache
def _noting_path(look_up: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(look_up)
    def noting(path: Any, *args: Any, **kwargs: Any) -> Any:
        if _recordings and kwargs.get("dir_fd") is None and (text := _data_path(path)):
            stamp = files.stamp_of(text)
            # A folder's time changes with whatever is written into it, so only its presence counts.
            _note(files.EXISTENCE + text if stamp and stamp.kind == stat.S_IFDIR else text)
        return look_up(path, *args, **kwargs)

    for name, functions in vars(os).items():
        if name.startswith("supports_") and isinstance(functions, set) and look_up in functions:
            functions.add(noting)  # `shutil` looks functions up in these sets.
    return noting


@functools.cache
def _noting_variable(get: Callable[..., Any]) -> Callable[..., Any]:
    def noting(environ: object, name: Any) -> Any:
        if isinstance(name, str | bytes):
            _note(files.VARIABLE + os.fsdecode(name))
        return get(environ, name)

    return noting


@functools.cache
def _noting_variable_names(iterate: Callable[..., Any]) -> Callable[..., Any]:
    def noting(environ: object) -> Any:
        _note(files.VARIABLE_NAMES)
        return iterate(environ)

    return noting


@functools.cache
def _noting_working_folder(get: Callable[[], str]) -> Callable[[], str]:
    def noting() -> str:
        _note(files.EXISTENCE + os.curdir)  # A relative path's stamp has the working folder.
        return get()

    return noting


@functools.cache
def _noting_users_module(find: Callable[..., Any]) -> Callable[..., Any]:
    """Notices a library that finds the user's code by a string, as Hydra's `instantiate` does."""

    def noting(name: str, *args: Any, **kwargs: Any) -> Any:
        module = find(name, *args, **kwargs)
        if not is_installed_module(getattr(module, "__dict__", {})):
            _note_unseen(f"looked up the module {name} by its name")
        return module

    return noting


@functools.cache
def _noting_socket(receive: Callable[..., Any]) -> Callable[..., Any]:
    def noting(*args: Any, **kwargs: Any) -> Any:
        _note_unseen(_SOCKET)
        return receive(*args, **kwargs)

    return noting


@functools.cache
def _accounting(read: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(read)
    def accounting(*args: Any, **kwargs: Any) -> Any:
        if path := _data_path(args[0] if args else kwargs.get("filename")):
            _note(path)
        before = _uncounted_bytes()
        result = read(*args, **kwargs)
        if before and (after := _uncounted_bytes()):
            _count(size := after[1] - before[1])
            for each in tuple(_recordings) if path else ():
                each.opened[str(path)] += size
        return result

    return accounting


def as_recorded(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a known reader that is cached itself, since no patch reaches `cached(cv2.imread)`."""
    readers = (getattr(sys.modules.get(module), name, None) for module, name in _KNOWN_READERS)
    is_known = any(fn is getattr(reader, "__wrapped__", reader) for reader in readers)
    return _accounting(fn) if is_known else fn


@functools.cache
def _counting(open_file: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(open_file)
    def counting(file: Any, *args: Any, **kwargs: Any) -> Any:
        opened = open_file(file, *args, **kwargs)
        raw = getattr(buffered := getattr(opened, "buffer", opened), "raw", buffered)
        # An unbuffered file has no other layer to keep it alive while its method runs.
        is_named = type(raw) is io.FileIO and raw is not opened and not isinstance(file, int)
        if _recordings and is_named and stat.S_ISREG(os.fstat(raw.fileno()).st_mode):
            # The buffered layers look these methods up on the raw file. A strong reference to the
            # raw file would keep it open after its user has dropped it.
            for name in ("read", "readall", "readinto"):
                method = getattr(io.FileIO, name)
                vars(raw)[name] = functools.partial(_read, method, weakref.ref(raw), file)
        return opened

    return counting


def _read(method: Callable[..., Any], raw: Callable[[], Any], file: Any, *args: Any) -> Any:
    result = method(raw(), *args)
    _count(size := result if isinstance(result, int) else len(result or b""))
    if not (path := _data_path(file)):
        return result
    for each in tuple(_recordings):
        if path not in each.opened and path not in each.created:
            each.unseen = "read from a file that an earlier call had opened"
        each.opened[path] += size
    return result
