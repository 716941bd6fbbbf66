"""Keeps a loader's dataset and collate_fn on the nodes, and sends them again when they change."""

import sys
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from torch.utils.data import IterableDataset

from rpcloader.errors import warn_user
from rpcloader.payload import requests, steps
from rpcloader.payload.long_lists import LongLists
from rpcloader.payload.pickling import pack_request
from rpcloader.system import limits
from rpcloader.torch_compat.lengths import map_style_length
from rpcloader.torch_compat.ranks import local_ranks
from rpcloader.trainer.client import building, warm_start
from rpcloader.trainer.client.building import BuildSteps
from rpcloader.trainer.client.connections import CloseGroup
from rpcloader.trainer.client.deployment import Deployment
from rpcloader.trainer.client.pool import WorkerPool, Workers, pool_for
from rpcloader.trainer.client.warm_start import Imports
from rpcloader.trainer.epochs.map_style.plan import VersionFindings
from rpcloader.trainer.epochs.sampling import Seeding
from rpcloader.trainer.remote_dataset.handle import backend_of
from rpcloader.trainer.scheduling.deployment_spec import DatasetRecords, DeploymentSpec
from rpcloader.usercode.capture import user_modules
from rpcloader.usercode.loading.held_generators import digest_of_state, find_generators
from rpcloader.usercode.loading.machine import installed_packages

_ACTIVITY = "while setting up the loader's dataset"
_SLOW_CHECK_S = 1.0


@dataclass(eq=False)
class LazyDeployment:
    """The dataset as it was when an epoch started. It goes to the nodes on first use."""

    pool: WorkerPool
    build_steps: BuildSteps
    handles: list[BuildSteps]
    records: DatasetRecords
    max_workers: int
    isolated: bool
    length: int | None
    opened: CloseGroup
    # The last version's deployment. It is kept until this version is connected, so that an implied
    # pool's local node stays up in between.
    predecessor: Deployment | None = None
    imports: Imports | None = None
    # Whether the dataset holds a RemoteDataset whose constructor's draws follow the trainer's seed.
    follows_trainers_seed: bool = False
    findings: VersionFindings = field(default_factory=VersionFindings)
    # For an iterable dataset, the trainer's versions of the packages that the pickle names.
    packages: dict[str, str] = field(default_factory=dict)
    deployment: Deployment | None = field(default=None, init=False)

    @property
    def sent_modules(self) -> Iterable[str]:
        return self.build_steps.modules

    def holds(self, packed: building.PackedObject, persistent: bool) -> bool:
        """Whether this version's dataset is the packed one, as far as its workers need to know."""
        step, deployment, followed = self.build_steps.steps[-1], self.deployment, []
        # Persistent workers stay, and get new shared values with their requests. A probe has no
        # such values, so this is safe only once the nodes have been compared with the trainer.
        if persistent and deployment and deployment.started:
            findings = self.findings
            if findings.checked or not (deployment.spec.probe and findings.trainer_can_load):
                followed = deployment.shared_values.followed_in(step.shared)
        return step.load().same_bytes(packed.payload, but=followed)

    def deploy(
        self, probe: requests.Probe | None = None, seeding: Seeding | None = None
    ) -> Deployment:
        """Sends this version to the nodes if need be. A map-style epoch gives both arguments."""
        if self.deployment is None or not self.deployment.usable:
            if not (probe and probe.keys and self.pool.connections.options.verify):
                probe = None
            probes = [probe, probe._replace(warm_up=True)] if probe else []
            self._deploy_imports()
            spec = DeploymentSpec(
                self.build_steps.steps,
                _ACTIVITY,
                self.records,
                self.max_workers,
                eager=seeding not in (None, "worker"),
                isolated=self.isolated,
                probe=probe,
                probes=tuple(pack_request(request).snapshot() for request in probes),
                expected_length=self.length,
                packages=self.packages,
                warns_if_unrepeatable=seeding in ("batch", "sample"),
                sharing=self.build_steps.sharing(),
            )
            self.deployment, self.predecessor = Deployment(self.pool.connections, spec), None
            self.opened.add(self.deployment)
        return self.deployment

    def _deploy_imports(self) -> None:
        imports = self.imports
        if imports and not (imports.deployment and imports.deployment.usable):
            before = imports.build_steps
            spec = DeploymentSpec(before.steps, _ACTIVITY, self.records, sharing=before.sharing())
            imports.deployment = Deployment(self.pool.connections, spec)
            self.opened.add(imports)

    def keep_warm(self) -> None:
        """Lets the program's next loader start from this version's connections and imports."""
        if self.deployment:
            warm_start.keep(self.pool, self.imports, self.deployment)


class EpochVersion:
    """The version that one epoch loads from. The first call fixes which version that is.

    A sampler may change the dataset as it starts, so the call may check the dataset again.
    """

    def __init__(
        self, at_start: LazyDeployment, look_again: Callable[[], LazyDeployment] | None
    ) -> None:
        self.latest, self._look_again = at_start, look_again

    def __call__(self) -> LazyDeployment:
        # Once the loader has been closed, a new version would start its workers after all.
        if self._look_again and not self.latest.opened.is_closed:
            self.latest, self._look_again = self._look_again(), None
        return self.latest


def _generators_in(dataset: object, collate_fn: object) -> set[int]:
    """Returns a digest of the state of each random generator that might be sent to the nodes."""
    if isinstance(dataset, IterableDataset):
        return set()
    modules = [sys.modules[name] for name in user_modules.loaded_modules()]
    roots = {"dataset": dataset, "collate_fn": collate_fn}
    not_sent = building.Handle, building.StaysInTrainer, WorkerPool, DatasetVersions
    return {digest_of_state(each) for _, each in find_generators(roots, modules, not_sent)}


def _versions_of_packages_in(packed: building.PackedObject) -> dict[str, str]:
    """Leaves out torch and NumPy, which often differ on a CPU node and get only a warning."""
    named = {name.partition(".")[0] for name in building.modules_named_in(packed)}
    return {name: version for name, version in installed_packages().items() if name in named}


class DatasetVersions:
    """Reuses the last epoch's deployment for as long as nothing that it holds has changed."""

    def __init__(self, dataset: object, collate_fn: object) -> None:
        self._generators_as_given = _generators_in(dataset, collate_fn)
        self._version: LazyDeployment | None = None
        self._opened = CloseGroup()
        self._workers: Workers = None
        self._long_lists: LongLists | None = None
        self._has_advised = False

    def current(
        self,
        serve: steps.Serve,
        workers: Workers,
        num_workers: int,
        isolated: bool,
        persistent: bool,
    ) -> LazyDeployment:
        last, began = self._version, time.perf_counter()
        if last and last.deployment and not last.deployment.usable:
            last = None
        # A host file is read once: it may be gone, or half rewritten, by a later epoch.
        named = last.pool if last and workers == self._workers else None
        named = named or (None if workers is None else pool_for(workers))
        long_lists = LongLists(earlier=self._long_lists)
        packed = building.pack_object(serve, is_step=True, long_lists=long_lists)
        long_lists.finish()
        self._long_lists = long_lists
        backends = [backend_of(handle) for handle in packed.handles.values()]
        pool = named or (backends[0].pool if backends else pool_for(None))
        max_workers = 0
        if pool.connections.workers is None:
            max_workers = num_workers or max(1, limits.usable_cpus() // local_ranks())
        if (
            last
            and (last.pool, last.max_workers, last.isolated) == (pool, max_workers, isolated)
            and last.handles == list(packed.handles)
            and last.holds(packed, persistent)
            and last.build_steps.is_current(pool.connections.options)
            and not (last.deployment and last.deployment.has_failed)
        ):
            self._advise_if_slow(time.perf_counter() - began)
            return last
        records = last.records if last and last.pool is pool else DatasetRecords()
        if backends and backends[0].pool is pool:
            # A handle that was forked or unpickled builds its dataset here.
            backends[0].deployment()
            records = backends[0].records
        self._workers, options = workers, pool.connections.options
        if isolated:  # An isolated deployment has no template to fork.
            build_steps, imports = building.extend(BuildSteps(), packed, options), None
        else:
            earlier = last if last and last.pool is pool else None
            build_steps, imports = _steps_for(packed, earlier, pool)
        self._version = LazyDeployment(
            pool,
            build_steps,
            list(packed.handles),
            records,
            max_workers,
            isolated,
            map_style_length(serve.dataset),
            self._opened,
            (last.deployment or last.predecessor) if last else None,
            imports,
            any(backend.description.follows_trainers_seed for backend in backends),
        )
        generators = _generators_in(serve.dataset, serve.collate_fn)
        self._version.findings.changed_in_trainer = generators - self._generators_as_given
        if (
            backends
            or options.setup
            or (pool.connections.workers and pool.connections.workers.inline)
        ):
            # The trainer can't check the nodes. It lacks the dataset or the effects of `setup`, or
            # it makes the batches itself.
            self._version.findings.trainer_can_load = False
        if isinstance(serve.dataset, IterableDataset):
            self._version.packages = _versions_of_packages_in(packed)
        return self._version

    def _advise_if_slow(self, took_s: float) -> None:
        if took_s > _SLOW_CHECK_S and not self._has_advised:
            self._has_advised = True
            warn_user(
                f"checking the dataset for changes took {took_s:.1f} s, as it will at each "
                "epoch. To avoid that, build it on the nodes with RemoteDataset, or keep its "
                "large arrays in files that it maps with np.load(..., mmap_mode='r')."
            )

    def unwell_nodes(self) -> Mapping[str, str]:
        deployment = self._version and self._version.deployment
        return deployment.status.unwell if deployment else {}

    def close(self) -> None:
        opened, self._opened, self._version = self._opened, CloseGroup(), None
        self._long_lists = None
        opened.close()


def _steps_for(
    packed: building.PackedObject, last: LazyDeployment | None, pool: WorkerPool
) -> tuple[BuildSteps, Imports | None]:
    """Returns a new version's steps. They start from the imports of `last` if those still hold."""
    options = pool.connections.options
    has_failed = last and last.deployment and last.deployment.has_failed
    imports = last.imports if last and not has_failed and not packed.handles else None
    if imports and imports.is_current(options):
        return building.extend(imports.build_steps, packed, options), imports
    if before := building.imports_for(packed, options):
        fresh = Imports(before, building.modules_named_in(packed))
        if not has_failed and (kept := warm_start.find(pool, fresh)):
            return building.extend(kept.build_steps, packed, options), kept
        return before.followed_by(packed.snapshot(options)), fresh
    return building.extend(BuildSteps(), packed, options), None
