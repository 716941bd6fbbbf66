"""The caller's side of a deployment, which stays open for as long as something refers to it."""

import contextlib
import logging
import math
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from rpcloader.errors import NodeUnavailableError, RpcLoaderError
from rpcloader.net.messages import FastPaths
from rpcloader.payload.exceptions import readable_stack
from rpcloader.system.text import plain
from rpcloader.trainer.client.connections import PoolConnections
from rpcloader.trainer.client.result_queue import ResultQueue
from rpcloader.trainer.io.interface import Loop, NodeStatus
from rpcloader.trainer.io.output_queue import log_levels
from rpcloader.trainer.scheduling import blame
from rpcloader.trainer.scheduling.blame import Evidence
from rpcloader.trainer.scheduling.deployment_spec import DeploymentSpec, DeploymentStatus, Phase
from rpcloader.trainer.scheduling.records import DedicatedWorker, Failures, Task
from rpcloader.trainer.scheduling.replica_check import Sampled
from rpcloader.usercode.capture.shared_state import SharedValues

logger = logging.getLogger(__name__)

_SLICE_S = 0.1
_LONG_WAIT_S = 60.0
_SUSPECT_THREADS_AFTER_S = 15.0
_MENTION_ABSENCE_AFTER_S = 2.0
# How long the start waits for nodes that are nearly there, so that their errors show up front.
_MIN_GRACE_S = 2.0
_MAX_GRACE_S = 10.0
_MAX_LISTED_NODES = 20
# A node that is frozen must not hold up the end of each epoch for long.
_END_WAIT_S = 1.0
_NOT_YET_PUBLISHED = DeploymentStatus()


def _close(connections: PoolConnections, io_loop: Loop, spec: DeploymentSpec) -> None:
    if io_loop.pid == os.getpid():
        io_loop.close_deployment(spec)
        connections.release(io_loop)


class Deployment:
    """One version of a dataset on all of a pool's nodes, and the caller's way to the I/O thread.

    Every wait goes through `wait`, which ends on an error, a closed pool or a lack of nodes.
    """

    def __init__(self, connections: PoolConnections, spec: DeploymentSpec) -> None:
        self.connections = connections
        options = connections.options
        levels = log_levels() if options.forward_output else None
        fast_paths: FastPaths = "uncoded" if options.compress is False else "on"
        fast_paths = fast_paths if options.fast_paths else "off"
        spec = self.spec = replace(
            spec, verify=options.verify, log_levels=levels, fast_paths=fast_paths
        )
        self._io_loop = connections.acquire()
        self.started = self._has_answered = False
        self.close = weakref.finalize(self, _close, connections, self._io_loop, spec)
        self.shared_workers = SharedWorkers(partial(self._io_loop.renew_workers, spec))
        self.shared_values = SharedValues(part for step in spec.steps for part in step.shared)
        self._io_loop.open_deployment(spec)

    @property
    def status(self) -> DeploymentStatus:
        return self._io_loop.status.deployments.get(self.spec.number, _NOT_YET_PUBLISHED)

    @property
    def nodes(self) -> tuple[NodeStatus, ...]:
        return self._io_loop.status.nodes

    @property
    def serving_nodes(self) -> set[str]:
        return {name for name, each in self.status.replicas.items() if each.phase.serves}

    @property
    def workers(self) -> int:
        """The number of workers on all the nodes that serve."""
        return self.spec.replica_set.workers

    @property
    def has_failed(self) -> bool:
        """Whether only a new deployment can serve, once the user has mended the cause."""
        status = self.status
        return bool(status.problem or (status.failure and not status.serving))

    @property
    def is_inherited(self) -> bool:
        """Whether the deployment belongs to the process that forked this one."""
        return self._io_loop.pid != os.getpid()

    @property
    def usable(self) -> bool:
        return self.close.alive and not self.is_inherited and not self._io_loop.stopping.is_set()

    def result_queue(self, **options: Any) -> ResultQueue:
        return ResultQueue(self._io_loop, self.spec.replica_set, **options)

    def close_dedicated(self, worker: DedicatedWorker) -> None:
        self._io_loop.close_dedicated(worker)

    def next_step(
        self, failures: Failures, trying: Mapping[str, float] | None = None
    ) -> tuple[Failures, blame.NextStep]:
        """Decides what follows the failures of work on dedicated workers, as the nodes stand now.

        The scheduler never retries such work. `trying` has the nodes that are still at it, and when
        each began. All times are those of `time.monotonic`.
        """
        status = self.status
        nodes = blame.NodeStates(
            sorted(self.serving_nodes, key=lambda node: (node in status.rested, node)),
            status.rested,
            status.arriving > 0,
            bool(self.spec.replica_set.missing),
            trying or {},
        )
        return blame.next_step(failures, nodes, time.monotonic())

    def blame_node(self, node: str, evidence: Evidence) -> None:
        self._io_loop.blame_node(self.spec, node, evidence)

    def set_standard(self, sampled: Sampled) -> None:
        """Sets the samples that nodes which join from now on must match."""
        self._io_loop.set_standard(self.spec, sampled)

    def set_prefetch_factor(self, prefetch_factor: int | None) -> None:
        self._io_loop.set_prefetch_factor(self.spec, prefetch_factor)

    def locate(self, task: Task) -> list[str]:
        """Returns the nodes that are working on the task."""
        return self._io_loop.locate(task)

    def whereabouts(self, task: Task) -> str:
        """Returns " on node01" for a message, or nothing if no node is working on the task."""
        nodes = " and ".join(self.locate(task))
        return f" on {nodes}" if nodes else ""

    def warn_once(self, topic: str, text: str) -> None:
        """Queues a warning for the next `check`, once for all versions of the dataset."""
        self._io_loop.warning_queue.warn(text, f"{topic} {self.spec.records.number}")

    def check(self) -> None:
        """Raises what has gone wrong with the deployment, and shows the nodes' output."""
        self._io_loop.check_alive()
        self._io_loop.output_queue.emit()
        if not self.close.alive:
            raise RpcLoaderError("this dataset or loader has been closed")
        if problem := self.status.problem:
            raise problem.make_error()
        if self._io_loop.warning_queue.pending:
            self._io_loop.warning_queue.emit()

    def wait_until_started(self, timeout_s: float = 0) -> None:
        if self.started:
            return
        spec, io_loop, results = self.spec, self._io_loop, self.result_queue()
        needed = 1 if spec.records.started else self.connections.options.min_nodes
        began = time.monotonic()
        # A loader's timeout is for batches, so connecting and importing get extra time.
        allowance_s = timeout_s and timeout_s + self.connections.options.connect_timeout
        self.wait(
            results,
            lambda: self.status.serving >= needed,
            self._describe_start,
            allowance_s,
            needed,
        )
        grace_s = min(_MAX_GRACE_S, max(_MIN_GRACE_S, time.monotonic() - began))
        self.wait_briefly(lambda: not self._nodes_are_close_behind(), grace_s)
        self._check_refusals()
        if not self.connections.has_run:
            self._warn_of_absent_nodes()
        self.started = spec.records.started = self.connections.has_run = True
        io_loop.complete_initial_nodes(spec)
        self.check()

    def _check_enough_can_build(self, needed: int) -> None:
        status = self.status
        is_short = status.serving + status.arriving < needed
        if (
            status.failure
            and is_short
            and not status.problem
            and not self._nodes_are_close_behind()
        ):
            raise status.failure.make_error()

    def _warn_of_absent_nodes(self) -> None:
        absent = [node for node in self.nodes if node.listed and not node.connected]
        if absent:
            listing = "; ".join(f"{n.name}: {n.state}" for n in absent[:_MAX_LISTED_NODES])
            text = f"starting without {listing}. A node joins once it is up."
            self._io_loop.warning_queue.warn(text, topic="absent nodes")

    def wait_for_probes(self) -> None:
        """Waits briefly for the probes, but only at the end of a dataset's first epoch.

        What the probes of a later version find is reported during its next epoch.
        """
        records = self.spec.records
        is_first, records.has_ended_an_epoch = not records.has_ended_an_epoch, True
        if self.status.probing and is_first:
            self.wait_briefly(lambda: not self.status.probing, _MIN_GRACE_S)
        self.check()

    def wait_briefly(self, is_done: Callable[[], object], limit_s: float) -> None:
        """Waits up to `limit_s` for a change in the deployment's status."""
        ends = time.monotonic() + limit_s
        self.wait(
            self.result_queue(), lambda: is_done() or time.monotonic() > ends, self._describe_start
        )

    def _nodes_are_close_behind(self) -> bool:
        if self.status.awaits_initial:
            return True
        return not self.connections.has_run and (
            not self._io_loop.status.folders_read or not all(node.tried for node in self.nodes)
        )

    def _check_refusals(self) -> None:
        for node in self.nodes:
            if refusal := node.refusal:
                if node.listed and not self.connections.has_run:
                    raise type(refusal)(*refusal.args)
                text = f"leaving out a node, and any others like it: {refusal}"
                self._io_loop.warning_queue.warn(text, topic=type(refusal).__name__)

    def wait(
        self,
        results: ResultQueue,
        is_done: Callable[[], object],
        what: Callable[[], str],
        timeout_s: float = 0,
        needed_nodes: int = 1,
    ) -> None:
        """Returns once `is_done()`. `what()` names the awaited thing, for messages."""
        waited_s, absent_s, report_at_s = 0.0, 0.0, _LONG_WAIT_S
        self._io_loop.listeners.add(results.wake)
        try:
            while True:
                results.listening = True
                if not self.started:
                    self._check_enough_can_build(needed_nodes)
                self.check()
                if is_done():
                    self._has_answered |= self.started
                    self._io_loop.output_queue.emit()  # Output may have come with the result.
                    return
                if timeout_s and waited_s >= timeout_s:
                    raise RuntimeError(
                        f"DataLoader timed out after {timeout_s} seconds, waiting for {what()}. "
                        f"Raise `timeout` if that is to be expected. {self._lost_threads()}"
                        f"Nodes:\n{self._node_states()}{self._stack()}"
                    )
                before = time.monotonic()
                results.sleep(min(_SLICE_S, timeout_s - waited_s if timeout_s else math.inf))
                # A much longer sleep means that this process was suspended, which doesn't count.
                slept_s = min(time.monotonic() - before, 3 * _SLICE_S)
                waited_s += slept_s
                if self.status.serving >= needed_nodes:
                    # A failing node may serve for a moment again and again, which must not restart
                    # the count.
                    absent_s = absent_s if self.status.failure else 0.0
                elif self.status.serving + self.status.arriving < needed_nodes:
                    self._note_absence(absent_s, absent_s + slept_s, needed_nodes)
                    absent_s += slept_s
                if slept_s >= _SLICE_S or not self.started:
                    self._check_refusals()
                if waited_s >= _SUSPECT_THREADS_AFTER_S and (hint := self._lost_threads()):
                    self.warn_once("lost threads", f"no worker has answered yet. {hint.strip()}")
                if waited_s >= report_at_s:
                    report_at_s *= 2
                    details = self._node_states() + self._stack()
                    logger.warning("waited %.0f s for %s. Nodes:\n%s", waited_s, what(), details)
        finally:
            results.listening = False
            self._io_loop.listeners.discard(results.wake)

    def _describe_start(self) -> str:
        return f"the nodes {self.spec.activity}"

    def _stack(self) -> str:
        """Describes the stack of the process that has kept the caller waiting longest."""
        node, stack = self._io_loop.find_stack(self.spec) or ("", None)
        if stack is None or not stack.process:
            return ""
        if not stack.dump:
            return (
                f"\nOn {node}, {plain(stack.process)}, gives no stack. It is stopped, or inside a "
                "call that no signal interrupts, such as a read from a mount that hangs."
            )
        return f"\nOn {node}, {plain(stack.process)}, is here:\n{readable_stack(stack.dump)}"

    def _lost_threads(self) -> str:
        """Returns a hint if workers hang from the start and the dataset has started threads."""
        description = self.status.description
        if self._has_answered or not self.started or not (description and description.threads):
            return ""
        return (
            f"Building the dataset started threads ({', '.join(description.threads[:4])}), which "
            'a forked worker lacks and may wait on for ever. Pass multiprocessing_context="spawn", '
            "so that each worker builds its own dataset. "
        )

    def _note_absence(self, before_s: float, now_s: float, needed: int) -> None:
        limit_s = self.connections.options.connect_timeout
        wanted = "a node" if needed == 1 else f"{needed} nodes (min_nodes)"
        if now_s >= limit_s:
            status = self.status
            if status.failure and any(r.phase is Phase.LEFT_OUT for r in status.replicas.values()):
                raise status.failure.make_error()
            refusals = [node.refusal for node in self.nodes if node.refusal]
            kind = type(refusals[0]) if refusals and not self.connections.has_run else None
            raise (kind or NodeUnavailableError)(
                f"waited {limit_s:g} s for {wanted} in vain. Start launchers, or raise "
                f"connect_timeout; `rpcloader check` shows more. Nodes:\n{self._node_states()}"
            )
        mention_at_s = min(_MENTION_ABSENCE_AFTER_S, limit_s / 2)
        if before_s < mention_at_s <= now_s:
            how_long = f" up to {limit_s:g} s" if limit_s < math.inf else ""
            logger.warning("waiting%s for %s. Nodes:\n%s", how_long, wanted, self._node_states())

    def _node_states(self) -> str:
        nodes, replicas = self.nodes, self.status.replicas
        lines = [
            f"{node.name}: {replicas.get(node.name, node.state)}"
            for node in nodes[:_MAX_LISTED_NODES]
        ]
        if len(nodes) > _MAX_LISTED_NODES:
            lines.append(f"and {len(nodes) - _MAX_LISTED_NODES} more")
        workers = self.connections.workers
        for folder in workers.folders if workers else ():
            if all(node.listed for node in nodes):
                lines.append(f"@{folder}: no launcher has announced itself there")
        for name in workers.dns_names if workers else ():
            if all(node.listed for node in nodes):
                lines.append(f"dns://{name}: the name has no address")
        return "\n".join(f"  {line}" for line in lines)


class SharedWorkers:
    """Tracks the users of the shared workers by tokens: epochs, which may overlap, and profiles.

    The epochs of persistent workers have their base seed for a token, and never release it.
    """

    def __init__(self, renew: Callable[[Callable[[], None]], None]) -> None:
        """`renew` has the nodes replace used workers, and calls back once those hold no file."""
        self._renew = renew
        self._users: set[object] = set()

    def claim(self, token: object) -> None:
        """Adds an epoch that starts, which must not get workers that have loaded anything else."""
        if self._users and token not in self._users:
            self._renew(lambda: None)
            self._users = {user for user in self._users if not isinstance(user, int)}
        self._users.add(token)

    def share(self, token: object) -> None:
        """Adds a user that takes the workers as they are."""
        self._users.add(token)

    def release(self, token: object) -> None:
        """The last user waits for the workers to close files that the program may now write."""
        self._users.discard(token)
        if self._users:
            return
        ended: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._renew(lambda: ended.put(None))
        # The garbage collector may close an epoch on one of our own threads, which must not block.
        if not threading.current_thread().name.startswith("rpcloader-"):
            with contextlib.suppress(queue.Empty):
                ended.get(timeout=_END_WAIT_S)
