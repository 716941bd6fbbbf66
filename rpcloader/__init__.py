"""A PyTorch DataLoader whose workers run on other machines."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rpcloader.errors import (
    AuthenticationError,
    DatasetMismatchError,
    NodeUnavailableError,
    RpcLoaderError,
    RpcLoaderWarning,
    VersionMismatchError,
    WorkerCrashError,
)

if TYPE_CHECKING:
    from rpcloader.compute.module import RemoteModule
    from rpcloader.trainer.dataset import RemoteDataset
    from rpcloader.trainer.loader import RemoteDataLoader
    from rpcloader.trainer.pool import WorkerPool

__version__ = "0.1.0"

__all__ = [
    "AuthenticationError",
    "DatasetMismatchError",
    "NodeUnavailableError",
    "RemoteDataLoader",
    "RemoteDataset",
    "RemoteModule",
    "RpcLoaderError",
    "RpcLoaderWarning",
    "VersionMismatchError",
    "WorkerCrashError",
    "WorkerPool",
]

# Loaded on first use, so that the launcher and the command line start without torch.
_LAZY = {
    "RemoteDataLoader": "rpcloader.trainer.loader",
    "RemoteDataset": "rpcloader.trainer.dataset",
    "RemoteModule": "rpcloader.compute.module",
    "WorkerPool": "rpcloader.trainer.pool",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'rpcloader' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
