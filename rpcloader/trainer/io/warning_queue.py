"""Warnings that arise on other threads or machines, raised once each on the user's thread."""

import functools
import logging
import sys
import warnings
from collections import deque

from rpcloader.errors import warn_user
from rpcloader.net.messages import Warned

logger = logging.getLogger(__name__)

_MAX_REMEMBERED = 10_000


class WarningQueue:
    """Warnings that wait to be shown.

    Any thread may add to it. The caller's thread raises them, where its filters apply.
    """

    def __init__(self) -> None:
        self.pending: deque[str | Warned] = deque()
        self._seen: set[str] = set()

    def warn(self, text: str, topic: str | None = None, node: str | None = None) -> None:
        """Queues one warning for each topic. Without a `topic`, the text is its own topic.

        Each further `node` that the topic comes up for gets one line in the log.
        """
        topic = topic or text
        if node and topic in self._seen and f"{topic} {node}" not in self._seen:
            logger.warning("%s", text)
        if node:
            self._seen.add(f"{topic} {node}")
        self._add(topic, text)

    def relay(self, warned: Warned) -> None:
        if len(self._seen) < _MAX_REMEMBERED:
            self._add(f"{warned.category_name} {warned.text}", warned)

    def _add(self, topic: str, entry: str | Warned) -> None:
        if topic not in self._seen:
            self._seen.add(topic)
            self.pending.append(entry)

    def emit(self) -> None:
        while True:
            try:
                entry = self.pending.popleft()
            except IndexError:
                return
            if isinstance(entry, str):
                warn_user(entry)
            else:
                warning = _rebuild(entry)
                where = entry.filename, entry.line, entry.module or "__main__"
                warnings.warn_explicit(warning, type(warning), *where)


def _rebuild(warned: Warned) -> Warning:
    """Recreates a node's warning, in its own class if that is loaded here.

    The class's __init__ is skipped, because it may need more arguments.
    """
    found: object = functools.reduce(
        lambda owner, name: getattr(owner, name, None),
        warned.category_name.split("."),
        sys.modules.get(warned.category_module),
    )
    if isinstance(found, type) and issubclass(found, Warning) and found.__str__ is Warning.__str__:
        return found.__new__(found, warned.text)
    return UserWarning(warned.text)
