"""Warnings that arise on other threads or machines, raised once each on the user's thread."""

import functools
import sys
import warnings
from collections import deque

from rpcloader.errors import RpcLoaderWarning
from rpcloader.wire.messages import Warned

_MAX_REMEMBERED = 10_000


class Notices:
    def __init__(self) -> None:
        self.pending: deque[str | Warned] = deque()
        self._seen: set[str] = set()

    def warn(self, text: str, topic: str | None = None) -> None:
        """One warning per topic, which is the text itself unless given."""
        self._add(topic or text, text)

    def relay(self, warned: Warned) -> None:
        if len(self._seen) < _MAX_REMEMBERED:
            self._add(f"{warned.category_name} {warned.text}", warned)

    def _add(self, topic: str, notice: str | Warned) -> None:
        if topic not in self._seen:
            self._seen.add(topic)
            self.pending.append(notice)

    def emit(self) -> None:
        while True:
            try:
                notice = self.pending.popleft()
            except IndexError:
                return
            if isinstance(notice, str):
                warn_user(notice)
            else:
                warning = _rebuild(notice)
                where = notice.filename, notice.line, notice.module or "__main__"
                warnings.warn_explicit(warning, type(warning), *where)


def warn_user(text: str) -> None:
    """Points at the first caller outside rpcloader."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("rpcloader."):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, RpcLoaderWarning, stacklevel=level)


def _rebuild(warned: Warned) -> Warning:
    """Of its own class if that is loaded here. Not through __init__, which may want more."""
    found: object = functools.reduce(
        lambda owner, name: getattr(owner, name, None),
        warned.category_name.split("."),
        sys.modules.get(warned.category_module),
    )
    if isinstance(found, type) and issubclass(found, Warning) and found.__str__ is Warning.__str__:
        return found.__new__(found, warned.text)
    return UserWarning(warned.text)
