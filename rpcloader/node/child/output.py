"""Sends what the user's code prints and logs to its trainer."""

import contextlib
import io
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TextIO

import wrapt

from rpcloader.net.messages import LOGURU, Dropped, Logged, Output, Printed
from rpcloader.node.child.loguru_sink import forward_loguru
from rpcloader.system.rate_limit import RateLimit
from rpcloader.torch_compat.seeding import python_number

_MAX_LINE_CHARACTERS = 4000
_MAX_RECORD_CHARACTERS = 16_000
_MAX_EXTRAS = 32
_MAX_C_INT = (1 << 31) - 1
_USUAL_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_call_handlers = logging.Logger.callHandlers
_with_exception = logging.Formatter().format


class OutputForwarder:
    """Stands in for `sys.stdout`, `sys.stderr` and the log handlers that write to them.

    Before `start` is called, and in a process that the user's code forks, output is left as it is.
    """

    def __init__(self, send: Callable[[Output], None]) -> None:
        self._send = send
        self._pid: int | None = None
        self._trainers_levels: dict[str, int] = {}
        self._limit = RateLimit()
        self._is_quiet = False
        self._in_handlers = threading.local()
        self._streams = _LineWriter(self, sys.stdout, False), _LineWriter(self, sys.stderr, True)
        sys.stdout, sys.stderr = self._streams

        def call_handlers(logger: logging.Logger, record: logging.LogRecord) -> None:
            self._log(logger, record)

        logging.Logger.callHandlers = call_handlers  # type: ignore[assignment,method-assign]
        forward = partial(forward_loguru, self._log_loguru, self._forwards_loguru, self._muted)
        wrapt.register_post_import_hook(forward, "loguru")

    def start(self, log_levels: dict[str, int] | None) -> None:
        """Applies the trainer's log levels, so that a record is made here if it would be there."""
        self._pid = None if log_levels is None else os.getpid()
        self._trainers_levels = log_levels or {}
        for name, level in (log_levels or {}).items():
            logger = logging.getLogger(name)
            if logger.level != level:  # Each call of setLevel visits every logger.
                logger.setLevel(level)

    def follow_fork(self) -> None:
        self._pid, self._limit = self._pid and os.getpid(), RateLimit()

    @contextlib.contextmanager
    def quiet(self) -> Iterator[None]:
        self._is_quiet = True
        try:
            yield
        finally:
            self._is_quiet = False

    def flush(self) -> None:
        """Sends any unfinished line, which would be lost when SIGKILL ends this process."""
        for stream in self._streams:
            stream.finish()
        if self._limit.dropped:
            self._send(Dropped(self._limit.take_dropped()))

    @property
    def is_on(self) -> bool:
        return self._pid == os.getpid()

    @property
    def is_muted(self) -> bool:
        return self._is_quiet or getattr(self._in_handlers, "now", False)

    def print(self, is_stderr: bool, line: str) -> None:
        if self._limit.admits(time.monotonic()):
            self._send(Printed(is_stderr, sendable_text(line)))

    def _trainers_level(self, logger: str) -> int:
        while logger and logger not in self._trainers_levels:
            logger = logger.rpartition(".")[0]
        return self._trainers_levels[logger]

    def _log(self, logger: logging.Logger, record: logging.LogRecord) -> None:
        if not self.is_on or record.levelno < self._trainers_level(logger.name):
            _call_handlers(logger, record)  # The trainer won't show this record, so the node may.
            return
        if not self._is_quiet and self._limit.admits(time.monotonic()):
            text = sendable_text(_text_of(record), _MAX_RECORD_CHARACTERS)
            name, function = sendable_text(logger.name), sendable_text(record.funcName or "")
            where = sendable_text(record.pathname), sendable_number(record.lineno)
            level = sendable_number(record.levelno)
            self._send(Logged(name, level, text, *where, function, _extra_of(record)))
        # The trainer shows the record. This process's handlers still get it, but what they print is
        # dropped, so that it doesn't appear twice.
        with self._muted():
            _call_handlers(logger, record)

    @contextlib.contextmanager
    def _muted(self) -> Iterator[None]:
        self._in_handlers.now = True
        try:
            yield
        finally:
            self._in_handlers.now = False

    def _forwards_loguru(self) -> bool:
        return self.is_on and LOGURU in self._trainers_levels

    def _log_loguru(self, message: Any) -> None:
        record = message.record
        if self._is_quiet or record["level"].no < self._trainers_levels[LOGURU]:
            return
        if self._limit.admits(time.monotonic()):
            logged = Logged(
                sendable_text(record["name"]),
                sendable_number(record["level"].no),
                sendable_text(message.removesuffix("\n"), _MAX_RECORD_CHARACTERS),
                sendable_text(record["file"].path),
                sendable_number(record["line"]),
                sendable_text(record["function"]),
                _sendable_fields(record["extra"].items()),
                sendable_text(record["level"].name),
            )
            self._send(logged)


class _LineWriter(io.TextIOBase):
    """Gathers text into lines. `fileno`, `buffer` and the rest are the original stream's."""

    def __init__(self, forwarder: OutputForwarder, original: TextIO, is_stderr: bool) -> None:
        self._forwarder, self._original, self._is_stderr = forwarder, original, is_stderr
        self._unfinished = ""

    def write(self, text: str) -> int:
        if self._forwarder.is_muted:
            return len(text)
        if not self._forwarder.is_on:
            return self._original.write(text)
        *lines, unfinished = (self._unfinished + text).split("\n")
        self._unfinished = unfinished[: _MAX_LINE_CHARACTERS + 1]
        for line in lines:
            self._forwarder.print(self._is_stderr, line)
        return len(text)

    def finish(self) -> None:
        if self._unfinished:
            self.write("\n")
        self.flush()

    def flush(self) -> None:
        self._original.flush()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._original.fileno()

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._original.encoding

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def _text_of(record: logging.LogRecord) -> str:
    try:
        return _with_exception(record)
    except Exception as error:  # As in logging itself, a bad call must not fail the batch.
        return f"{record.msg!r} can't be formatted: {error!r}"


def sendable_number(value: Any) -> int:
    """Makes a line number or a level fit a message. Python lets either be any object at all."""
    try:
        return min(max(int(value), 0), _MAX_C_INT)
    except (TypeError, ValueError, OverflowError):
        return 0


def sendable_text(value: object, limit: int = _MAX_LINE_CHARACTERS) -> str:
    text = str(value)
    text = text if len(text) <= limit else f"{text[:limit]}..."
    return text.encode(errors="backslashreplace").decode()


def _extra_of(record: logging.LogRecord) -> dict[str, Any]:
    """Returns the attributes from `extra=` as numbers or text, for the trainer's log format."""
    return _sendable_fields(p for p in vars(record).items() if p[0] not in _USUAL_ATTRIBUTES)


def _sendable_fields(fields: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    extra = list(fields)
    return {str(_field(name)): _field(python_number(value)) for name, value in extra[:_MAX_EXTRAS]}


def _field(value: Any) -> Any:
    if type(value) in (bool, float, type(None)) or (type(value) is int and abs(value) < 1 << 63):
        return value
    return sendable_text(_text_of(logging.makeLogRecord({"msg": value})))
