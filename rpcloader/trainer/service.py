"""Keeps a loader's dataset and collate_fn on the nodes, and sends them again when they change."""

import weakref
from dataclasses import dataclass, field

from rpcloader.trainer import recipe
from rpcloader.trainer.dataset import remote_of
from rpcloader.trainer.deployment import Deployment
from rpcloader.trainer.job import Job, Lineage
from rpcloader.trainer.pool import WorkerPool, Workers, pool_for
from rpcloader.trainer.ranks import local_ranks
from rpcloader.trainer.recipe import Recipe
from rpcloader.wire import machine, requests
from rpcloader.wire.codec import pack_request
from rpcloader.wire.lengths import map_style_length


@dataclass(eq=False)
class Version:
    """The dataset as it was when an epoch started. It goes to the nodes on first use."""

    pool: WorkerPool
    recipe: Recipe
    handles: list[Recipe]
    lineage: Lineage
    share: int
    isolated: bool
    length: int | None
    opened: "weakref.WeakSet[Deployment]"
    # Kept until this one is connected, so that an implied pool's local node stays up in between.
    predecessor: Deployment | None = None
    deployment: Deployment | None = field(default=None, init=False)

    def deploy(self, probe: requests.Probe | None = None) -> Deployment:
        if self.deployment is None or not self.deployment.usable:
            probes = [probe, probe._replace(warm_up=True)] if probe and probe.keys else []
            job = Job(
                self.recipe.steps,
                "while setting up the loader's dataset",
                self.lineage,
                self.share,
                eager=probe is not None,
                isolated=self.isolated,
                probes=tuple(pack_request(request).snapshot() for request in probes),
                expected_length=self.length,
            )
            self.deployment, self.predecessor = Deployment(self.pool.connections, job), None
            self.opened.add(self.deployment)
        return self.deployment


class Service:
    def __init__(self) -> None:
        self._version: Version | None = None
        self._opened: weakref.WeakSet[Deployment] = weakref.WeakSet()
        self._workers: Workers = None

    def current(
        self, serve: requests.Serve, workers: Workers, num_workers: int, isolated: bool
    ) -> Version:
        last = self._version
        if last and last.deployment and not last.deployment.usable:
            last = None
        # A host file is read once: it may be gone, or half rewritten, by a later epoch.
        named = last.pool if last and workers == self._workers else None
        named = named or (None if workers is None else pool_for(workers))
        draft = recipe.draft(serve, is_step=True)
        remotes = [remote_of(handle) for handle in draft.handles.values()]
        pool = named or (remotes[0].pool if remotes else pool_for(None))
        share = 0
        if pool.connections.workers is None:
            share = num_workers or max(1, machine.usable_cpus() // local_ranks())
        if (
            last
            and (last.pool, last.share, last.isolated) == (pool, share, isolated)
            and last.handles == list(draft.handles)
            and last.recipe.steps[-1].same_bytes(draft.packed)
            and last.recipe.is_current()
            and not (last.deployment and last.deployment.job.problem)
        ):
            return last
        lineage = last.lineage if last and last.pool is pool else Lineage()
        if remotes and remotes[0].pool is pool:
            remotes[0].deployment()  # After a fork or unpickling, it has yet to be built here.
            lineage = remotes[0].lineage
        self._workers = workers
        self._version = Version(
            pool,
            recipe.extend(Recipe(), draft, pool.connections.options),
            list(draft.handles),
            lineage,
            share,
            isolated,
            map_style_length(serve.dataset),
            self._opened,
            (last.deployment or last.predecessor) if last else None,
        )
        return self._version

    def close(self) -> None:
        self._version = None
        for deployment in list(self._opened):
            deployment.close()
