"""Keeps loading remote under frameworks that build a DataLoader of their own.

It all runs on the caller's thread. rpcloader/plugins.py installs the modules named for frameworks
when those are imported. For any other library, `make_remote` moves one loader to the nodes, and
`install` (serving.py) all of the process's.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rpcloader.integrations.rebuild import make_remote

__all__ = ["make_remote"]


# On first use, since it imports torch.
def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from rpcloader.integrations import rebuild

    return getattr(rebuild, name)
