"""SlurmPool and RayPool."""

import importlib.util
import math
import os
import sys
import weakref
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import msgspec

from rpcloader.elastic.folder import PoolFolder, PoolOrder, Spec
from rpcloader.elastic.member import Member
from rpcloader.elastic.meter import Meter
from rpcloader.elastic.pace import pace_from_environment
from rpcloader.elastic.providers.kinds import PROVIDER_KINDS
from rpcloader.elastic.providers.sbatch_flags import parse_sbatch_flags
from rpcloader.net.addresses import MAX_NODES, WorkerList, parse_workers
from rpcloader.net.pool_options import PoolOptions
from rpcloader.system.text import first_few
from rpcloader.trainer.client.connections import PoolConnections
from rpcloader.trainer.client.pool import WorkerPool, Workers
from rpcloader.trainer.client.supplied import SuppliedLoop
from rpcloader.trainer.scheduling.records import ReceivedResult

_NO_NODES = WorkerList((), None, ())

# So that a pickled pool comes back as the one that this process has already.
_pools: "weakref.WeakValueDictionary[str, ElasticPool]" = weakref.WeakValueDictionary()


class _ElasticConnections(PoolConnections):
    """Each I/O thread that it starts makes its process a member of the pool."""

    def __init__(self, order: PoolOrder, beside: WorkerList, options: PoolOptions) -> None:
        super().__init__(beside, options, explicit=True)
        self.order, self.beside, self.meter = order, beside, Meter()
        self._pace = pace_from_environment()

    def _new_io_loop(self) -> SuppliedLoop:
        options = self.options
        spec = Spec(
            self.order,
            min(options.min_nodes, self.order.max_nodes),
            str(options.key_file),
            (f"--max-message-bytes={int(min(options.max_message_bytes, 1 << 50))}",),
            self._pace,
            ray_address=_ray_address() if self.order.provider == "ray" else "",
        )
        # Only now: a framework may tell a rank of its run after the pool has been made.
        pool = PoolFolder.of(spec)
        self.workers = replace(self.beside, folders=(*self.beside.folders, pool.nodes))
        return SuppliedLoop(self._nodes(), options, Member(pool, spec, self.meter))


class ElasticPool(WorkerPool):
    """A WorkerPool that gets its own nodes. It asks for none until it is first used."""

    connections: _ElasticConnections

    def __init__(self, order: PoolOrder, workers: Workers, options: dict[str, Any]) -> None:
        _check_count("max_nodes", order.max_nodes, MAX_NODES)
        if isinstance(workers, ElasticPool):
            raise TypeError("`workers` can't be another pool that gets its own nodes")
        beside = (
            workers.connections.workers
            if isinstance(workers, WorkerPool)
            else parse_workers(workers)
        ) or _NO_NODES
        if beside.inline:
            raise ValueError('workers="inline" uses no nodes; use "local" beside a pool')
        if options.get("connect_timeout") is None:
            options = options | {"connect_timeout": math.inf}  # A queue takes as long as it takes.
        # An announce folder stands for the nodes to come, while the options are checked.
        checked = WorkerPool("@/", **options).connections.options
        most = order.max_nodes + len(beside.addresses) + bool(beside.local)
        if checked.min_nodes > most and not beside.folders:
            raise ValueError(f"min_nodes is {checked.min_nodes}, but there can be only {most}")
        self._begin(os.urandom(8).hex(), order, beside, checked)

    def _begin(
        self, token: str, order: PoolOrder, beside: WorkerList, options: PoolOptions
    ) -> None:
        self._set_up(_ElasticConnections(order, beside, options))
        self._token, _pools[token] = token, self

    def note_batch(self, received: ReceivedResult, elapsed_s: float, wait_s: float) -> None:
        self.connections.meter.add(received, elapsed_s, wait_s)

    def summary(self) -> str:
        order, beside = self.connections.order, self.connections.beside.entries()
        source = PROVIDER_KINDS[order.provider].label
        own = f"up to {order.max_nodes} {source} node" + "s" * (order.max_nodes > 1)
        return first_few([own, *beside], 4)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.summary()})"

    def __reduce__(self) -> tuple[Any, ...]:
        connections = self.connections
        # WorkerPool knows how to pickle the nodes and the options.
        plain = WorkerPool.__new__(WorkerPool)
        plain._set_up(PoolConnections(connections.beside, connections.options, explicit=True))
        return _rebuild, (type(self), self._token, msgspec.to_builtins(connections.order), plain)


class SlurmPool(ElasticPool):
    """A WorkerPool that asks SLURM for as many nodes as keep the trainer fed.

    Args:
        sbatch_flags: For one node's job, such as "-p cpu -c 16 --mem 32G -t 1:00:00".
        max_nodes: The most jobs to hold, apart from those that wait for their successors.
        workers: Nodes that serve beside them. "local" serves at once, at a low priority.
        pool_options: WorkerPool's keywords. `connect_timeout` has no limit by default.
    """

    def __init__(
        self,
        sbatch_flags: str | Iterable[str],
        *,
        max_nodes: int,
        workers: Workers = None,
        **pool_options: Any,
    ) -> None:
        order = PoolOrder("slurm", max_nodes, sbatch_flags=parse_sbatch_flags(sbatch_flags))
        super().__init__(order, workers, pool_options)


class RayPool(ElasticPool):
    """A WorkerPool that asks a running Ray cluster for as many nodes as keep the trainer fed.

    Args:
        cpus: Of each node. Several nodes may share one of Ray's machines.
        max_nodes: The most nodes to hold.
        workers: Nodes that serve beside them. "local" serves at once, at a low priority.
        pool_options: WorkerPool's keywords. `connect_timeout` has no limit by default.
    """

    def __init__(
        self, *, cpus: int, max_nodes: int, workers: Workers = None, **pool_options: Any
    ) -> None:
        _check_count("cpus", cpus, 4096)
        if importlib.util.find_spec("ray") is None:
            raise ImportError("RayPool needs Ray. Install it with: pip install 'rpcloader[ray]'")
        super().__init__(PoolOrder("ray", max_nodes, cpus=cpus), workers, pool_options)


def _check_count(name: str, value: object, most: int) -> None:
    if type(value) is not int or not 1 <= value <= most:
        raise ValueError(f"{name} must be a whole number from 1 to {most}, not {value!r}")


def _ray_address() -> str:
    """The cluster that the program has joined, or else the one that Ray itself would find."""
    ray = sys.modules.get("ray")
    return ray.get_runtime_context().gcs_address if ray and ray.is_initialized() else "auto"


def _rebuild(
    kind: type[ElasticPool], token: str, order: dict[str, Any], plain: WorkerPool
) -> ElasticPool:
    pool = _pools.get(token)
    if pool is None or pool.connections.closed:
        pool, connections = kind.__new__(kind), plain.connections
        assert connections.workers
        pool._begin(
            token, msgspec.convert(order, PoolOrder), connections.workers, connections.options
        )
    return pool
