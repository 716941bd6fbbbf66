"""What rpcloader itself raises. An exception from the user's code keeps its own type."""

import sys
import warnings
from collections.abc import Callable

# Messages advise Python's keywords. `rpcloader run` adds a function that turns those into flags.
rewordings: list[Callable[[str], str]] = []


def worded(text: str) -> str:
    """Returns a message with its advice in the form that this process's user can follow."""
    for reword in rewordings:
        text = reword(text)
    return text


class RpcLoaderError(RuntimeError):
    """The base class of rpcloader's errors."""

    def __str__(self) -> str:
        return worded(super().__str__())


class NodeUnavailableError(RpcLoaderError):
    """No node could be reached in time, or the one node that held some state is gone."""


class AuthenticationError(RpcLoaderError):
    """A node holds another key, or the key file can't be used."""


class VersionMismatchError(RpcLoaderError):
    """A node speaks another protocol version or runs another Python minor version."""


class DatasetMismatchError(RpcLoaderError):
    """The nodes' replicas of a dataset differ, so going on would repeat or skip samples."""


class WorkerCrashError(RpcLoaderError):
    """The same work keeps killing the processes that run it."""


class RpcLoaderWarning(UserWarning):
    """Training goes on, but not quite as asked."""

    def __str__(self) -> str:
        return worded(super().__str__())


def warn_user(text: str) -> None:
    """Issues an RpcLoaderWarning that points at the first caller outside rpcloader."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("rpcloader."):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, RpcLoaderWarning, stacklevel=level)
