"""What rpcloader itself raises. An exception from the user's code keeps its own type."""

import sys
import warnings


class RpcLoaderError(RuntimeError):
    """Base of rpcloader's errors."""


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


def warn_user(text: str) -> None:
    """Points at the first caller outside rpcloader."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("rpcloader."):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, RpcLoaderWarning, stacklevel=level)
