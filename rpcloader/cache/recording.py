"""Records what a call takes from outside Python: files, their absence, and the environment."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from rpcloader.cache.keys import files, libraries
from rpcloader.cache.keys.files import Stamps

_NOT_DATA = ("/proc/", "/sys/")
# What these read is code or a log, and has no bearing on a result.
_BYSTANDERS = ("importlib._bootstrap", "importlib._bootstrap_external", "linecache", "logging")
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_CALLER = "rpcloader.cache.call"


class Recording:
    def __init__(self) -> None:
        # Files that were opened, listed or looked for, and variables, each as it was beforehand.
        self.stamps: Stamps = {}
        # By other threads meanwhile, which may or may not have been working for this call.
        self.nearby: Stamps = {}
        self.written: set[str] = set()
        # What this thread opened itself, apart from what it learnt from other cached calls.
        self.opened: set[str] = set()


class _Thread(threading.local):
    # One for each cached call under way in this thread.
    recordings: tuple[Recording, ...] = ()


_thread = _Thread()
_all: list[Recording] = []
_lock = threading.Lock()
_replaced: dict[str, Callable[..., Any]] = {}


def _reset() -> None:
    """A forked child has none of the other threads."""
    global _lock
    _lock, _all[:] = threading.Lock(), _thread.recordings


os.register_at_fork(after_in_child=_reset)


@contextlib.contextmanager
def recording() -> Iterator[Recording]:
    _listen()
    own, outer = Recording(), _thread.recordings
    with _lock:
        if not _replaced:
            # They raise no audit event. Not for good, as it slows them.
            _replaced.update(stat=os.stat, access=os.access)
            vars(os).update({name: _noting(look_up) for name, look_up in _replaced.items()})
        _all.append(own)
    _thread.recordings = (*outer, own)
    try:
        yield own
    finally:
        _thread.recordings = outer
        with _lock:
            _all.remove(own)
            if not _all:
                vars(os).update(_replaced)
                _replaced.clear()
        for path in list(own.written):  # Its own temporary files.
            own.stamps.pop(path, None)
            own.nearby.pop(path, None)


def note(stamps: Stamps) -> None:
    """What a cached function rests on, any cached function that has called it rests on too.

    A thread with no cached call of its own may be working for any of the others.
    """
    own = [each.stamps for each in _thread.recordings]
    for noted in own or [each.nearby for each in tuple(_all)]:
        for path, stamp in stamps.items():
            noted.setdefault(path, stamp)


def _note_lookup(name: str) -> None:
    stamp = files.stamp_of(name)
    # A folder's time changes with whatever is written into it.
    if not (stamp and stamp.is_folder):
        note({name: stamp})


def _is_a_bystander() -> bool:
    frame: Any = sys._getframe(1)
    while frame and (module := frame.f_globals.get("__name__")) != _CALLER:
        if module in _BYSTANDERS:
            return True
        frame = frame.f_back
    return False


def _data_path(path: object) -> str | None:
    if not isinstance(path, str | bytes | os.PathLike):
        return None  # A descriptor.
    text = os.fsdecode(path)
    is_data = not (text.startswith(_NOT_DATA) or libraries.holds(text) or _is_a_bystander())
    return text if is_data else None


@functools.cache
def _noting(look_up: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(look_up)
    def noting(path: Any, *args: Any, **kwargs: Any) -> Any:
        if _all and kwargs.get("dir_fd") is None and (text := _data_path(path)):
            _note_lookup(text)
        return look_up(path, *args, **kwargs)

    for name, functions in vars(os).items():
        if name.startswith("supports_") and isinstance(functions, set) and look_up in functions:
            functions.add(noting)  # `shutil` asks what each of them supports.
    return noting


@functools.cache
def _listen() -> None:
    sys.addaudithook(_on_event)
    environ: Any = vars(os)["_Environ"]
    get_variable = environ.__getitem__

    def noting(self: object, name: Any) -> Any:
        if _all and isinstance(name, str | bytes) and not _is_a_bystander():
            _note_lookup(files.VARIABLE + os.fsdecode(name))
        return get_variable(self, name)

    environ.__getitem__ = noting


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "os.listdir", "os.scandir", "os.mkdir") or not _all:
        return
    if not (path := _data_path(arguments[0])):
        return
    makes_a_folder = event == "os.mkdir" and not files.stamp_of(path)
    if makes_a_folder or (event == "open" and arguments[2] & _WRITING):
        for each in _thread.recordings or tuple(_all):
            each.written.add(path)
    elif event != "os.mkdir":
        note({path: (stamp := files.stamp_of(path))})
        if stamp and not stamp.is_folder:
            for each in _thread.recordings:
                each.opened.add(path)
