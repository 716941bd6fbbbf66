"""Keeps a loader's dataset and collate_fn on the nodes, and sends them again when they change."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field

from rpcloader.payload import requests, steps
from rpcloader.payload.pickling import pack_request
from rpcloader.system import limits
from rpcloader.torch_compat.lengths import map_style_length
from rpcloader.torch_compat.ranks import local_ranks
from rpcloader.trainer.client import building
from rpcloader.trainer.client.building import BuildSteps
from rpcloader.trainer.client.deployment import Deployment
from rpcloader.trainer.client.pool import WorkerPool, Workers, pool_for
from rpcloader.trainer.remote_dataset.handle import backend_of
from rpcloader.trainer.scheduling.deployment_spec import DatasetHistory, DeploymentSpec


@dataclass(eq=False)
class LazyDeployment:
    """The dataset as it was when an epoch started. It goes to the nodes on first use."""

    pool: WorkerPool
    build_steps: BuildSteps
    handles: list[BuildSteps]
    history: DatasetHistory
    max_workers: int
    isolated: bool
    length: int | None
    opened: "weakref.WeakSet[Deployment]"
    # Kept until this one is connected, so that an implied pool's local node stays up in between.
    predecessor: Deployment | None = None
    deployment: Deployment | None = field(default=None, init=False)

    def deploy(self, probe: requests.Probe | None = None, seed: int | None = None) -> Deployment:
        if self.deployment is None or not self.deployment.usable:
            probes = []
            if probe and probe.keys and self.pool.connections.options.verify:
                probes = [probe, probe._replace(warm_up=True)]
            spec = DeploymentSpec(
                self.build_steps.steps,
                "while setting up the loader's dataset",
                self.history,
                self.max_workers,
                eager=probe is not None,
                isolated=self.isolated,
                probes=tuple(pack_request(request).snapshot() for request in probes),
                expected_length=self.length,
                seed=seed,
            )
            self.deployment, self.predecessor = Deployment(self.pool.connections, spec), None
            self.opened.add(self.deployment)
        return self.deployment


class DatasetVersions:
    """Reuses the last epoch's deployment for as long as nothing that it holds has changed."""

    def __init__(self) -> None:
        self._version: LazyDeployment | None = None
        self._opened: weakref.WeakSet[Deployment] = weakref.WeakSet()
        self._workers: Workers = None

    def current(
        self, serve: steps.Serve, workers: Workers, num_workers: int, isolated: bool
    ) -> LazyDeployment:
        last = self._version
        if last and last.deployment and not last.deployment.usable:
            last = None
        # A host file is read once: it may be gone, or half rewritten, by a later epoch.
        named = last.pool if last and workers == self._workers else None
        named = named or (None if workers is None else pool_for(workers))
        packed = building.pack_object(serve, is_step=True)
        backends = [backend_of(handle) for handle in packed.handles.values()]
        pool = named or (backends[0].pool if backends else pool_for(None))
        max_workers = 0
        if pool.connections.workers is None:
            max_workers = num_workers or max(1, limits.usable_cpus() // local_ranks())
        if (
            last
            and (last.pool, last.max_workers, last.isolated) == (pool, max_workers, isolated)
            and last.handles == list(packed.handles)
            and last.build_steps.steps[-1].load().same_bytes(packed.payload)
            and last.build_steps.is_current(pool.connections.options)
            and not (last.deployment and last.deployment.has_failed)
        ):
            return last
        history = last.history if last and last.pool is pool else DatasetHistory()
        if backends and backends[0].pool is pool:
            backends[0].deployment()  # After a fork or unpickling, it has yet to be built here.
            history = backends[0].history
        self._workers = workers
        self._version = LazyDeployment(
            pool,
            building.extend(BuildSteps(), packed, pool.connections.options),
            list(packed.handles),
            history,
            max_workers,
            isolated,
            map_style_length(serve.dataset),
            self._opened,
            (last.deployment or last.predecessor) if last else None,
        )
        return self._version

    def unwell_nodes(self) -> Mapping[str, str]:
        deployment = self._version and self._version.deployment
        return deployment.status.unwell if deployment else {}

    def close(self) -> None:
        self._version = None
        for deployment in list(self._opened):
            deployment.close()
