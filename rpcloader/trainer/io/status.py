"""What the I/O thread publishes for other threads to read. None of it ever changes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rpcloader.errors import RpcLoaderError
from rpcloader.trainer.scheduling.deployment_spec import DeploymentStatus


@dataclass(frozen=True)
class NodeStatus:
    """A node's connection. What it does for a deployment is in DeploymentStatus."""

    name: str
    # Named by the user, rather than found in a folder.
    listed: bool
    connected: bool = False
    # Whether a first try to connect has ended.
    tried: bool = False
    state: str = "connecting"
    # Why it won't serve us although it answers: another key or version.
    refusal: RpcLoaderError | None = None


@dataclass(frozen=True)
class PoolStatus:
    # In the order in which they were named or found.
    nodes: tuple[NodeStatus, ...]
    # Whether each announce folder has been read once.
    folders_read: bool
    # By the deployment's number.
    deployments: Mapping[int, DeploymentStatus] = field(default_factory=dict)
