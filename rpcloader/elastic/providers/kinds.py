"""Each scheduler's label, how a manager starts its provider, and how orphaned jobs end."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from rpcloader.elastic.folder import Spec
from rpcloader.elastic.provider import Provider
from rpcloader.elastic.providers import slurm_provider, ssh_provider


class ProviderKind(NamedTuple):
    label: str
    # Takes the manager's folder too. Raises ProviderError.
    start: Callable[[Spec, Path], Provider]
    # Ends the jobs of a manager that has died. None: the scheduler does so by itself.
    cancel_orphans: Callable[[Spec], None] | None


def _start_ray(spec: Spec, manager: Path) -> Provider:
    from rpcloader.elastic.providers.ray_provider import RayProvider  # Ray is an extra.

    return RayProvider(spec, manager)


# By `PoolOrder.provider`.
PROVIDER_KINDS = {
    "slurm": ProviderKind("SLURM", slurm_provider.SlurmProvider, slurm_provider.cancel_orphans),
    "ray": ProviderKind("Ray", _start_ray, None),
    "ssh": ProviderKind("ssh", ssh_provider.SshProvider, None),
}
