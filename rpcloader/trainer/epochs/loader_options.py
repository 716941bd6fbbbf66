"""The options that torch's DataLoader lacks.

`rpcloader run` makes its flags from these fields, so this module must not import torch.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    import torch

    from rpcloader.trainer.client.pool import Workers

Seeding = Literal["auto", "batch", "sample", "worker"]


class LoaderFields(NamedTuple):
    """RemoteDataLoader's docstring describes each option."""

    workers: "Workers" = None
    device: "torch.device | str | int | None" = None
    device_transform: Callable[[Any], Any] | None = None
    lookahead: int | None = None
    skip_errors: int = 0
    seeding: Seeding = "auto"
    trust_state: bool = False
