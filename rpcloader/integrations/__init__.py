"""Keeps loading remote under frameworks that build a DataLoader of their own.

Accelerate and timm are hooked without any call (see triggers.py). `make_remote` is for the rest.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rpcloader.integrations.rebuild import make_remote

__all__ = ["make_remote"]


# On first use: the loader imports triggers.py, and rebuild.py imports the loader.
def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from rpcloader.integrations import rebuild

    return getattr(rebuild, name)
