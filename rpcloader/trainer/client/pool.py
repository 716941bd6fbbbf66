"""WorkerPool: the connections to a set of nodes, and their options."""

import concurrent.futures
import os
import pickle
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import Executor, Future
from dataclasses import replace
from types import TracebackType
from typing import Any, Literal, ParamSpec, TypeVar

from rpcloader.errors import RpcLoaderError
from rpcloader.net import pool_options
from rpcloader.net.addresses import WorkerList, parse_workers
from rpcloader.net.keys import key_path
from rpcloader.net.pool_options import CompressOption, Env, PoolOptions, default_connect_timeout
from rpcloader.payload import reducers
from rpcloader.stored_names import stable_name
from rpcloader.system.text import first_few
from rpcloader.trainer.client.connections import PoolConnections
from rpcloader.trainer.client.executor import FunctionRunner
from rpcloader.trainer.scheduling.records import ReceivedResult

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# Datasets and loaders that name the same nodes share their connections, or their local node.
_implied: "weakref.WeakValueDictionary[tuple[WorkerList | None, PoolOptions], WorkerPool]"
_implied = weakref.WeakValueDictionary()


@stable_name
class WorkerPool(Executor):
    """Connections to data nodes. A pool is accepted as `workers`, and is an Executor too.

    It connects on first use. docs/reference.md describes the options.
    """

    def __init__(
        self,
        workers: "Workers" = None,
        *,
        key_file: str | os.PathLike[str] | None = None,
        encrypt: bool | None = None,
        compress: CompressOption = "auto",
        min_nodes: int = PoolOptions.min_nodes,
        connect_timeout: float | None = None,
        node_timeout: float = PoolOptions.node_timeout,
        max_buffer_bytes: int = PoolOptions.max_buffer_bytes,
        max_message_bytes: int = PoolOptions.max_message_bytes,
        ship: str | Iterable[str] | bool | None = None,
        env: str | Iterable[str] | Mapping[str, object] | None = None,
        per_node: str | Iterable[str] = (),
        setup: Callable[[], object] | None = None,
        verify: bool = True,
        forward_output: bool = True,
        fast_paths: bool = True,
    ) -> None:
        options = PoolOptions(
            key_path(key_file),
            encrypt,
            compress,
            min_nodes,
            default_connect_timeout() if connect_timeout is None else connect_timeout,
            node_timeout,
            max_buffer_bytes,
            max_message_bytes,
            _modules_to_add(ship),
            _variables_to_add(env),
            setup,
            verify,
            forward_output,
            (per_node,) if isinstance(per_node, str) else tuple(per_node),
            fast_paths=fast_paths,
        )
        if isinstance(workers, WorkerPool):
            nodes = workers.connections.workers
        else:
            nodes = parse_workers(workers)
        self._adopt(nodes, options)

    def _adopt(self, nodes: WorkerList | None, options: PoolOptions) -> None:
        """Checks the options against the nodes. A pool that gets its own nodes overrides this."""
        options.check_min_nodes(nodes)
        self._set_up(PoolConnections(nodes, options, explicit=True))

    def _set_up(self, connections: PoolConnections) -> None:
        self.connections = connections
        self._runner = FunctionRunner(connections)
        self._accepting = True

    def submit(
        self,
        fn: Callable[Parameters, Result],
        /,
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> Future[Result]:
        """Runs `fn` on a free worker. It is never repeated: if its node dies, the future fails."""
        if not self._accepting:
            raise RpcLoaderError("the pool has been closed; make a new WorkerPool")
        return self._runner.submit(fn, args, kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Closes the pool once the calls made so far have finished."""
        self._accepting = False
        pending = [f for f in self._runner.pending() if not (cancel_futures and f.cancel())]
        if wait or not pending:
            _close_after(pending, self.connections)
        else:
            arguments = (pending, self.connections)
            threading.Thread(target=_close_after, args=arguments, daemon=True).start()

    def close(self) -> None:
        """Disconnects now. Unfinished calls fail, and so do datasets and loaders on this pool."""
        self._accepting = False
        self.connections.close()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> Literal[False]:
        try:
            if kind is None:
                self.shutdown()
        finally:
            self.close()
        return False

    def __deepcopy__(self, memo: dict[int, Any]) -> "WorkerPool":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        nodes, options = self.connections.workers, self.connections.options
        # Like everything else that is meant for the nodes, `setup` may be a lambda.
        setup = options.setup and reducers.dumps(options.setup)
        options, env_token = pool_options.without_env_values(replace(options, setup=None))
        return _rebuild, (nodes, options, self.connections.explicit, setup, env_token)

    def check_before_epoch(self) -> None:
        """A pool that copies data to its nodes raises here if that copy is out of date."""

    def batch_listener(
        self, dataset: Hashable
    ) -> Callable[[ReceivedResult, float, float], None] | None:
        """A pool that sizes itself returns a function to be called as Recorder.add is.

        `dataset` tells one loader's work from another's, as validation's from training's.
        """
        return None

    def _names(self) -> list[str]:
        nodes = self.connections.workers
        return nodes.entries() if nodes else []

    def summary(self) -> str:
        """Names the pool's nodes in a few words."""
        return first_few(self._names(), 3) or "a node on this machine, as no workers are named"

    def __repr__(self) -> str:
        return f"WorkerPool({self._names() or ''})"


Workers = WorkerPool | str | Iterable[str] | None


def _modules_to_add(ship: str | Iterable[str] | bool | None) -> tuple[str, ...] | None:
    if ship is None or isinstance(ship, bool):
        return None if ship is False else ()
    modules = [ship] if isinstance(ship, str) else ship
    return tuple(getattr(module, "__name__", module) for module in modules)


def _variables_to_add(env: str | Iterable[str] | Mapping[str, object] | None) -> Env:
    given: Mapping[str, object]
    if isinstance(env, Mapping):
        given = env
    else:
        given = dict.fromkeys([env] if isinstance(env, str) else env or ())
    for name, value in given.items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in name:
            raise ValueError(
                f"env has {name!r}, which is no variable's name. Give names or patterns, as in "
                '["HF_HOME", "AWS_*"], or a dict of values, as in {"HF_HOME": "/scratch/hf"}.'
            )
        if given is env and not isinstance(value, str | int | float | os.PathLike):
            raise TypeError(f"env[{name!r}] must be text, a number or a path, not {value!r}")
    return tuple((name, None if value is None else str(value)) for name, value in given.items())


def _close_after(pending: list[Future[Any]], connections: PoolConnections) -> None:
    concurrent.futures.wait(pending)
    connections.close()


def _rebuild(
    nodes: WorkerList | None,
    options: PoolOptions,
    explicit: bool,
    setup: bytes | None = None,
    env_token: str | None = None,
) -> WorkerPool:
    options = pool_options.with_env_values(options, env_token)
    if setup:
        options = replace(options, setup=pickle.loads(setup))
    pool = None if explicit else _implied.get((nodes, options))
    if pool is None or pool.connections.closed:
        pool = WorkerPool.__new__(WorkerPool)
        pool._set_up(PoolConnections(nodes, options, explicit))
        if not explicit:
            _implied[nodes, options] = pool
    return pool


def pool_for(workers: Workers) -> WorkerPool:
    if isinstance(workers, WorkerPool):
        return workers
    options = PoolOptions(key_path(), connect_timeout=default_connect_timeout())
    return _rebuild(parse_workers(workers), options, explicit=False)


def set_default_pool(pool: WorkerPool) -> None:
    """Gives this pool, for as long as it lives, to datasets and loaders that name no workers."""
    implied = pool_for(None).connections
    _implied[implied.workers, implied.options] = pool
