"""SlurmPool, RayPool and SshPool."""

import json
import math
import os
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from rpcloader import stored_names
from rpcloader.elastic.folder import PoolFolder, PoolOrder, Spec
from rpcloader.elastic.manager import PROVIDER_KINDS
from rpcloader.elastic.member import Member, Meter
from rpcloader.elastic.orders import ray_order, slurm_order, ssh_order
from rpcloader.elastic.pace import pace_from_environment
from rpcloader.elastic.ssh.changes import SyncedFiles
from rpcloader.errors import DatasetMismatchError
from rpcloader.net.addresses import WorkerList
from rpcloader.net.pool_options import PoolOptions
from rpcloader.system.text import counted, first_few, plain
from rpcloader.trainer.client.connections import Loop, PoolConnections
from rpcloader.trainer.client.pool import WorkerPool, Workers
from rpcloader.trainer.scheduling.records import ReceivedResult

_NO_NODES = WorkerList((), None, ())

# The pools by their tokens, so that unpickling gives the pool that this process has already.
_pools: "weakref.WeakValueDictionary[str, ElasticPool]" = weakref.WeakValueDictionary()


class _ElasticConnections(PoolConnections):
    """Connections whose I/O thread makes its process a member of the pool."""

    def __init__(self, order: PoolOrder, beside: WorkerList, options: PoolOptions) -> None:
        super().__init__(beside, options, explicit=True)
        self.order, self.beside, self.meter = order, beside, Meter()
        self._pace = pace_from_environment()
        self._synced: SyncedFiles | None = None
        self._synced_in = 0

    def changed_file(self) -> str | None:
        """Names a synced file that has changed since this process, and not its parent, joined."""
        is_own = self._synced_in == os.getpid()
        return self._synced.change() if self._synced and is_own else None

    def _new_io_loop(self) -> Loop:
        options, most = self.options, self.order.max_nodes
        if self.order.sync:
            self._synced, self._synced_in = SyncedFiles(self.order.sync), os.getpid()
        spec = Spec(
            self.order,
            # Hosts cost nothing to hold, so all are started, however few the trainer waits for.
            most if self.order.hosts else min(options.min_nodes, most),
            str(options.key_file),
            (
                f"--max-message-bytes={int(min(options.max_message_bytes, 1 << 50))}",
                *self.order.launcher_flags,
            ),
            self._pace,
            has_other_nodes=self.beside != _NO_NODES,
            data_version=self._synced.version if self._synced else "",
        )
        if self.order.provider == "ray":
            spec = _with_ray_job(spec)
        # The folder is chosen this late because a framework may set the variables that name the run
        # after the pool has been made.
        pool = PoolFolder.of(spec)
        self.workers = replace(self.beside, folders=(*self.beside.folders, pool.nodes))
        return self._supplied_loop(partial(Member, pool, spec, self.meter))


class ElasticPool(WorkerPool):
    """A WorkerPool that gets its own nodes. It asks for none until it is first used."""

    connections: _ElasticConnections

    def __init__(self, order: PoolOrder, workers: Workers, options: dict[str, Any]) -> None:
        if isinstance(workers, ElasticPool):
            raise TypeError("`workers` can't be another pool that gets its own nodes")
        if options.get("connect_timeout") is None:
            options = options | {"connect_timeout": math.inf}  # A queue takes as long as it takes.
        self._order = order
        super().__init__(workers, **options)

    def _adopt(self, nodes: WorkerList | None, options: PoolOptions) -> None:
        beside = nodes or _NO_NODES
        if beside.inline:
            raise ValueError('workers="inline" uses no nodes; use "local" beside a pool')
        options.check_min_nodes(beside, self._order.max_nodes)
        self._begin(os.urandom(8).hex(), self._order, beside, options)

    def _begin(
        self, token: str, order: PoolOrder, beside: WorkerList, options: PoolOptions
    ) -> None:
        self._set_up(_ElasticConnections(order, beside, options))
        self._token, _pools[token] = token, self

    def check_before_epoch(self) -> None:
        if changed := self.connections.changed_file():
            raise DatasetMismatchError(
                f"{plain(changed)} has changed since the ssh hosts got their copy, so they would "
                "serve old data. If the dataset doesn't read it, sync only the paths that it does "
                "read. If it does, keep what changes in an attribute of the dataset, which is sent "
                "at each epoch, or make a new SshPool after each change."
            )

    def batch_listener(self, dataset: Hashable) -> Callable[[ReceivedResult, float, float], None]:
        return partial(self.connections.meter.add, dataset)

    def summary(self) -> str:
        order, beside = self.connections.order, self.connections.beside.entries()
        source = PROVIDER_KINDS[order.provider].label
        own = "up to " + counted(order.max_nodes, f"{source} node")
        hosts = [f"ssh://{login}" for login in order.hosts]
        return first_few([*(hosts or [own]), *beside], 4)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.summary()})"

    def __reduce__(self) -> tuple[Any, ...]:
        connections = self.connections
        # WorkerPool knows how to pickle the nodes and the options.
        base = WorkerPool.__new__(WorkerPool)
        base._set_up(PoolConnections(connections.beside, connections.options, explicit=True))
        kind = type(self).__name__ if stored_names.is_listed(type(self)) else type(self)
        order = msgspec.to_builtins(connections.order)
        return stored_names.call, (_rebuild_elastic.__name__, kind, self._token, order, base)


class SlurmPool(ElasticPool):
    """A WorkerPool that asks SLURM for as many nodes as keep the trainer fed.

    Args:
        sbatch_flags: The flags for one node's job, such as "-p cpu -c 16 --mem 32G -t 1:00:00".
        max_nodes: The most jobs to hold, apart from those that wait for their successors.
        workers: Nodes that serve beside them. "local" serves at once, at a low priority.
        launcher_flags: Flags for each launcher, such as "--cache-dir '$TMPDIR/cache'".
        interface: The nodes' network interface that batches take, such as "ib0".
        wrap: A command that each launcher runs inside, such as "apptainer exec image.sif".
        python: The nodes' Python, which needs rpcloader's requirements. By default the trainer's.
        pool_options: WorkerPool's keywords. `connect_timeout` has no limit by default.
    """

    def __init__(
        self,
        sbatch_flags: str | Iterable[str],
        *,
        max_nodes: int,
        workers: Workers = None,
        launcher_flags: str | Iterable[str] = (),
        interface: str | None = None,
        wrap: str | Iterable[str] = (),
        python: str | os.PathLike[str] | None = None,
        **pool_options: Any,
    ) -> None:
        order = slurm_order(sbatch_flags, max_nodes, launcher_flags, interface, wrap, python)
        super().__init__(order, workers, pool_options)


class RayPool(ElasticPool):
    """A WorkerPool that asks a running Ray cluster for as many nodes as keep the trainer fed.

    Args:
        cpus: The CPUs of each node. Several nodes may share one of Ray's machines.
        max_nodes: The most nodes to hold.
        workers: Nodes that serve beside them. "local" serves at once, at a low priority.
        launcher_flags: Flags for each launcher, such as "--cache-dir /mnt/cache".
        interface: The nodes' network interface that batches take, such as "ib0".
        pool_options: WorkerPool's keywords. `connect_timeout` has no limit by default.
    """

    def __init__(
        self,
        *,
        cpus: int,
        max_nodes: int,
        workers: Workers = None,
        launcher_flags: str | Iterable[str] = (),
        interface: str | None = None,
        **pool_options: Any,
    ) -> None:
        order = ray_order(cpus, max_nodes, launcher_flags, interface)
        super().__init__(order, workers, pool_options)


class SshPool(ElasticPool):
    """A WorkerPool on any Linux hosts that ssh reaches, which get the trainer's environment.

    Args:
        hosts: ssh's names for them, such as "box1,me@box2:2222", "box[1-4]" or "@hosts.txt".
        sync: Files and folders to copy to each host, where they appear under the same paths.
        python: An existing Python on the hosts. By default an environment is made on each.
        workers: Nodes that serve beside them. "local" serves at once, at a low priority.
        launcher_flags: Flags for each launcher, such as "--workers 8".
        pool_options: WorkerPool's keywords. `connect_timeout` has no limit by default.
    """

    def __init__(
        self,
        hosts: str | Iterable[str],
        *,
        sync: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] = (),
        python: str | os.PathLike[str] | None = None,
        workers: Workers = None,
        launcher_flags: str | Iterable[str] = (),
        **pool_options: Any,
    ) -> None:
        super().__init__(ssh_order(hosts, sync, python, launcher_flags), workers, pool_options)


def pool_of(order: dict[str, Any], **pool_options: Any) -> ElasticPool:
    """Makes the pool for `rpcloader run`, which has checked the order and passed it on as JSON."""
    checked = msgspec.convert(order, PoolOrder)
    pool: ElasticPool = object.__new__(SshPool if checked.hosts else SlurmPool)
    ElasticPool.__init__(pool, checked, None, pool_options)
    return pool


def _with_ray_job(spec: Spec) -> Spec:
    """Adds the cluster that the program has joined, if it has, and its `runtime_env` there."""
    ray = sys.modules.get("ray")
    if not (ray and ray.is_initialized()):
        return spec
    job = ray.get_runtime_context()
    return msgspec.structs.replace(
        spec, ray_address=job.gcs_address, ray_environment=json.dumps(dict(job.runtime_env))
    )


def _rebuild_elastic(
    kind: type[ElasticPool] | str, token: str, order: dict[str, Any], base: WorkerPool
) -> ElasticPool:
    """`kind` is a user's subclass, or the stable name of one of our classes."""
    pool = _pools.get(token)
    if pool is None or pool.connections.closed:
        pool = stored_names.new(kind) if isinstance(kind, str) else kind.__new__(kind)
        connections = base.connections
        assert connections.workers
        pool._begin(
            token, msgspec.convert(order, PoolOrder), connections.workers, connections.options
        )
    return pool


_rebuild = _rebuild_elastic  # Pickles of format version 2 and earlier use this name.
