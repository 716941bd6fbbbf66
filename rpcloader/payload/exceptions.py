"""Carries an exception from a node to the trainer, with its type and its traceback."""

import linecache
import os
import re
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any

from rpcloader.errors import RpcLoaderError, worded
from rpcloader.introspection.object_graph import find_unpicklable
from rpcloader.net.messages import Failure, InlinePayload
from rpcloader.payload.pickling import pack_result, unpack_result
from rpcloader.system.text import plain

FILES_ARE_NOT_SENT = (
    "Data files are not sent to the nodes: put them at the same path on each, or copy them there "
    "with `rpcloader run --ssh HOSTS --sync PATH`."
)
_MAX_TEXT_CHARACTERS = 32_000
_MAX_PICKLED_BYTES = 1 << 20
_FRAME_WITHOUT_SOURCE = re.compile(
    r'^([ |]*)File "(.*)", line (\d+), in .*\n(?!\1  )', re.MULTILINE
)
_DUMPED_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_OUR_FILES = re.compile(r"/rpcloader/(node|usercode|payload)/|^<frozen runpy>|/runpy\.py$")


class RemoteTraceback(Exception):
    """The cause that we chain to an exception from a node, so that Python prints its origin."""


def _clip(text: str) -> str:
    text = text.encode(errors="backslashreplace").decode()
    half = _MAX_TEXT_CHARACTERS // 2
    return text if len(text) <= _MAX_TEXT_CHARACTERS else f"{text[:half]}\n...\n{text[-half:]}"


def _round_trip(obj: object) -> tuple[bytes, Any] | None:
    try:
        inline = pack_result(obj).inline()
        copy = unpack_result(inline.head, inline.buffers)
        pickled = pack_result(inline).head
    except Exception:
        return None
    return (pickled, copy) if len(pickled) <= _MAX_PICKLED_BYTES else None


class _WithoutInit:
    """Pickles an exception that pickle gets wrong, as when `__init__` doesn't take its `args`."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        error = self._error
        args = error.args if _round_trip(error.args) else (_clip(str(error)),)
        attributes = {name: value for name, value in vars(error).items() if _round_trip(value)}
        return _rebuild, (type(error), args, attributes)


def _rebuild(
    kind: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]
) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error


def _summary(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


def capture(error: BaseException) -> Failure:
    summary = _summary(error)
    trip = _round_trip(error)
    if trip is None or type(trip[1]) is not type(error) or _summary(trip[1]) != summary:
        trip = _round_trip(_WithoutInit(error))
    missing = error.name if isinstance(error, ModuleNotFoundError) else None
    lines = traceback.format_exception(type(error), error, _from_users_code(error.__traceback__))
    return Failure(
        summary=_clip(summary),
        traceback=_clip("".join(lines)),
        pickled=trip[0] if trip else b"",
        missing_module=missing or "",
        is_os_error=isinstance(error, OSError),
    )


def add_note(error: BaseException, note: str) -> None:
    """Does what BaseException.add_note does, which Python 3.10 lacks."""
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]


def restore(failure: Failure, node: str, executable: str, doing: str) -> BaseException:
    error: BaseException
    if failure.missing_module:
        text = (
            f"No module named {failure.missing_module!r} on {node}, whose interpreter is "
            f"{executable}. Install the package there or, if it is your own code, name it in "
            "WorkerPool(ship=[...])."
        )
        error = ModuleNotFoundError(worded(text), name=failure.missing_module)
    else:
        try:
            inline: InlinePayload = unpack_result(failure.pickled, ())
            error = unpack_result(inline.head, inline.buffers)
        except Exception as problem:
            error = RpcLoaderError(
                f"{failure.summary} (raised on {node}; its type can't be rebuilt here: {problem!r})"
            )
    if notes := getattr(error, "__notes__", None):  # The node didn't know how to word its advice.
        vars(error)["__notes__"] = [worded(note) if type(note) is str else note for note in notes]
    error = with_origin(error, f"on {node}", doing)
    missing = error.filename if isinstance(error, FileNotFoundError) else None
    if isinstance(missing, str | bytes | os.PathLike) and os.path.exists(missing):
        add_note(error, f"The trainer has that file. {FILES_ARE_NOT_SENT}")
    error.__cause__ = RemoteTraceback(f"on {node}, {doing}:\n{_with_sources(failure.traceback)}")
    return error


def with_origin(error: BaseException, where: str, doing: str) -> BaseException:
    if isinstance(error, StopIteration):
        # A StopIteration that `next()` raises would silently end the epoch.
        error = RpcLoaderError(f"StopIteration was raised {where} {doing}; raise an error instead")
    add_note(error, f"Raised {where} {doing}.")
    return error


def blame_result(error: Exception, result: object, pack: Callable[[Any], object]) -> None:
    unpicklable = find_unpicklable(result, "result", pack)
    add_note(error, f"{unpicklable} can't be pickled to go to the trainer.")


def _from_users_code(frames: TracebackType | None) -> TracebackType | None:
    """Drops our own frames that lead to the user's code. An error of ours keeps them all."""
    entry = frames
    while entry and _OUR_FILES.search(entry.tb_frame.f_code.co_filename):
        entry = entry.tb_next
    return entry or frames


def _with_sources(text: str) -> str:
    """Adds the lines of a script or a notebook, whose files a node need not have."""

    def add_source(frame: re.Match[str]) -> str:
        source = linecache.getline(frame[2], int(frame[3])).strip()
        return f"{frame[0]}{frame[1]}  {source}\n" if source else frame[0]

    return _FRAME_WITHOUT_SOURCE.sub(add_source, text)


def readable_stack(dump: str) -> str:
    """Formats faulthandler's dump like a traceback, starting where the user's code begins."""
    frames = _DUMPED_FRAME.findall(dump)[::-1]
    users = [frame for frame in frames if not _OUR_FILES.search(frame[0])]
    lines = (
        f'  File "{plain(path)}", line {line}, in {plain(function)}\n'
        for path, line, function in users or frames
    )
    return _with_sources("".join(lines)).rstrip()
