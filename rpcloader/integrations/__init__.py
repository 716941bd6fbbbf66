"""Keeps loading remote under frameworks that build or wrap a loader of their own.

All of it runs on the caller's thread. rpcloader/plugins.py installs each module that is named for a
framework once that framework is imported. For any other library, `make_remote` (rebuild.py) moves
one loader to the nodes, and `install` (serving.py) moves all of the process's loaders.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rpcloader.integrations.rebuild import make_remote

__all__ = ["make_remote"]


# `make_remote` is imported on first use, since it imports torch.
def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from rpcloader.integrations import rebuild

    return getattr(rebuild, name)
