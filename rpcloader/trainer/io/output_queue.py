"""What the user's code has printed or logged on the nodes, on its way to the caller's thread."""

import logging
import sys
import time
from collections import deque
from pathlib import PurePath
from types import FunctionType
from typing import Any

from rpcloader.net.messages import LOGURU, Dropped, Logged, Output, Printed
from rpcloader.system.rate_limit import BURST_LINES, LINES_PER_S, RateLimit
from rpcloader.system.text import plain

_MAX_PENDING = 10 * BURST_LINES
_COUNT_INTERVAL_S = 5.0
# Every new worker finds out anew that a fast path doesn't fit, and logs that here.
_SHOWN_ONCE_LOGGER = "rpcloader.fast.switch"


class OutputQueue:
    """The nodes' printed and logged lines, until they are shown.

    The I/O thread adds to it. The caller's thread writes, so a slow terminal stalls no node.
    """

    def __init__(self) -> None:
        self.pending: deque[tuple[str, Printed | Logged]] = deque()
        self._limit = RateLimit()
        # Only the I/O thread writes `_limit.dropped`, and only the caller's thread writes this.
        self._dropped_reported = 0
        self._next_count_at = 0.0
        self._shown_once: set[tuple[str, str]] = set()

    def add(self, node: str, output: Output) -> None:
        if isinstance(output, Logged) and output.logger == _SHOWN_ONCE_LOGGER:
            if (node, output.text) in self._shown_once:
                return
            self._shown_once.add((node, output.text))
        if isinstance(output, Dropped):
            self._limit.dropped += output.count
        elif len(self.pending) >= _MAX_PENDING:
            self._limit.dropped += 1
        elif self._limit.admits(time.monotonic()):
            self.pending.append((node, output))

    def emit(self, is_last: bool = False) -> None:
        for _ in range(len(self.pending)):
            try:
                node, output = self.pending.popleft()
            except IndexError:
                break  # Another of the user's threads was quicker.
            if isinstance(output, Logged):
                (_log_with_loguru if output.loguru_level else _log)(node, output)
            else:
                stream = sys.stderr if output.is_stderr else sys.stdout
                print(f"[{node}] {_as_text(output.text)}", file=stream)
        count = self._limit.dropped - self._dropped_reported
        if count and (is_last or time.monotonic() >= self._next_count_at):
            self._dropped_reported += count
            self._next_count_at = time.monotonic() + _COUNT_INTERVAL_S
            print(
                f"rpcloader: {count:,} lines from the nodes were dropped, to keep to {LINES_PER_S} "
                "a second.",
                file=sys.stderr,
            )


def _log(node: str, logged: Logged) -> None:
    logger = logging.getLogger(logged.logger)
    if logger.isEnabledFor(logged.level):
        text = _message_of(node, logged)
        where = plain(logged.filename), logged.line
        record = logger.makeRecord(
            logger.name, logged.level, *where, text, (), None, logged.function
        )
        for name, value in ({"node": node} | logged.extra).items():
            if not hasattr(record, name):
                setattr(record, name, plain(value) if isinstance(value, str) else value)
        logger.handle(record)


def _log_with_loguru(node: str, logged: Logged) -> None:
    def set_origin(record: dict[str, Any]) -> None:
        path = PurePath(plain(logged.filename))
        record["file"].name, record["file"].path = path.name, str(path)
        record.update(module=path.stem, line=logged.line, function=plain(logged.function))
        record["extra"].update(
            {name: plain(v) if isinstance(v, str) else v for name, v in logged.extra.items()},
            node=node,
        )

    if loguru := sys.modules.get("loguru"):
        is_known = logged.loguru_level in loguru.logger._core.levels
        # loguru takes the name that `disable` and the sinks' filters go by from its caller.
        call = FunctionType(_call.__code__, {"__name__": plain(logged.logger)})
        log = loguru.logger.patch(set_origin).log
        call(log, logged.loguru_level if is_known else logged.level, _message_of(node, logged))


def _call(function: Any, *arguments: object) -> None:
    function(*arguments)


def _message_of(node: str, logged: Logged) -> str:
    return "\n".join(f"[{node}] {_as_text(line)}" for line in logged.text.split("\n"))


def _as_text(line: str) -> str:
    return "\t".join(map(plain, line.split("\t")))


def log_levels() -> dict[str, int]:
    """Returns the level of each logger that has its own. The root logger's name is empty."""
    loggers = logging.root.manager.loggerDict.copy()
    named = {n: each.level for n, each in loggers.items() if isinstance(each, logging.Logger)}
    if loguru := sys.modules.get("loguru"):
        named[LOGURU] = int(min(max(1, loguru.logger._core.min_level), 1 << 30))
    return {"": logging.root.level} | {name: level for name, level in named.items() if level}
