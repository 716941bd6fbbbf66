"""A PyTorch DataLoader whose workers run on other machines.

docs/design.md has the object model, and docs/contributing.md a map of these packages.
"""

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
from rpcloader.stored_names import serve_old_modules
from rpcloader.version import __version__ as __version__

if TYPE_CHECKING:
    from rpcloader.cache.function import cached
    from rpcloader.compute.on_trainer.module import RemoteModule
    from rpcloader.elastic.pools import RayPool, SlurmPool, SshPool
    from rpcloader.integrations.serving import install
    from rpcloader.trainer.client.pool import WorkerPool
    from rpcloader.trainer.remote_dataset.handle import RemoteDataset
    from rpcloader.trainer.remote_loader.loader import RemoteDataLoader


__all__ = [
    "AuthenticationError",
    "DatasetMismatchError",
    "NodeUnavailableError",
    "RayPool",
    "RemoteDataLoader",
    "RemoteDataset",
    "RemoteModule",
    "RpcLoaderError",
    "RpcLoaderWarning",
    "SlurmPool",
    "SshPool",
    "VersionMismatchError",
    "WorkerCrashError",
    "WorkerPool",
    "cached",
    "install",
]

# Loaded on first use, so that the launcher and the command line start without torch.
_LAZY = {
    "RayPool": "rpcloader.elastic.pools",
    "RemoteDataLoader": "rpcloader.trainer.remote_loader.loader",
    "RemoteDataset": "rpcloader.trainer.remote_dataset.handle",
    "RemoteModule": "rpcloader.compute.on_trainer.module",
    "SlurmPool": "rpcloader.elastic.pools",
    "SshPool": "rpcloader.elastic.pools",
    "WorkerPool": "rpcloader.trainer.client.pool",
    "cached": "rpcloader.cache.function",
    "install": "rpcloader.integrations.serving",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'rpcloader' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


serve_old_modules()
