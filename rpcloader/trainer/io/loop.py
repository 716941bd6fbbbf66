"""A pool's I/O thread: sole owner of its sockets, its scheduler and its deployments.

Other threads call only the public methods of IOLoop, which queue their work for this one, and read
only `status`, which is replaced and never changed. The thread holds no reference to a public
object, so those can be collected, and it never unpickles.
"""

import contextlib
import logging
import os
import queue
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import zmq

from rpcloader.errors import RpcLoaderError
from rpcloader.net import messages, sockets
from rpcloader.net.addresses import WorkerList
from rpcloader.net.dialer import Connection, Dialer
from rpcloader.net.keys import load_key
from rpcloader.net.messages import ProtocolError
from rpcloader.net.pool_options import PoolOptions
from rpcloader.system import limits
from rpcloader.system.event_loop import EventLoop
from rpcloader.trainer.io.interface import PoolStatus
from rpcloader.trainer.io.local_node import LocalNode
from rpcloader.trainer.io.membership import Membership, WantedNode
from rpcloader.trainer.io.node_link import NodeLink
from rpcloader.trainer.io.output_queue import OutputQueue
from rpcloader.trainer.io.replica_io import ReplicaIO
from rpcloader.trainer.io.task_io import TaskIO
from rpcloader.trainer.io.warning_queue import WarningQueue
from rpcloader.trainer.scheduling import placement
from rpcloader.trainer.scheduling.blame import Evidence
from rpcloader.trainer.scheduling.deployment_spec import DeploymentSpec
from rpcloader.trainer.scheduling.deployments import Deployments
from rpcloader.trainer.scheduling.health import ConnectedNode
from rpcloader.trainer.scheduling.records import (
    AttemptStage,
    DedicatedWorker,
    Loss,
    Task,
    TaskQueue,
)
from rpcloader.trainer.scheduling.replica_check import Sampled
from rpcloader.trainer.scheduling.scheduler import Scheduler

logger = logging.getLogger(__name__)

_TICK_S = 1.0
_COALESCE_S = 0.004
_MAX_GATHERED = 16
_THREADS_EXIT_WAIT_S = 0.3
_CLOSE_WAIT_S = 1.5
_DRAINING = "it is shutting down"


class Supply(Protocol):
    """Brings nodes into one of the pool's announce folders, for as long as the I/O thread runs."""

    def start(self) -> None: ...

    def check(self) -> None:
        """Raises if waiting for nodes is in vain. Every wait calls it, so it must be quick."""

    def stop(self) -> None: ...


class IOLoop:
    """A pool's I/O thread, which alone touches its control sockets and its scheduler.

    Each turn runs the queued commands, acts on the scheduler's plan, publishes and sleeps.
    """

    def __init__(
        self, workers: WorkerList, options: PoolOptions, local_yields: bool = False
    ) -> None:
        key = load_key(options.key_file)
        limits.allow_many_descriptors()
        # Any thread may use these fields, which `Loop` explains.
        self.pid = os.getpid()
        self.warning_queue = WarningQueue()
        self.output_queue = OutputQueue()
        self.stopping = threading.Event()
        local = LocalNode(workers.local.workers, options, local_yields) if workers.local else None
        self.local = local
        self.supply: Supply | None = None
        self.listeners: set[Callable[[], None]] = set()

        self._options = options
        self._failure: Exception | None = None
        self._event_loop = EventLoop()
        self._context = sockets.new_context()
        self._commands: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        # While the thread is coalescing commands, it wakes by itself within _COALESCE_S.
        self._asleep = self._coalescing = False
        self._wake_receiver, self._wake_sender = socket.socketpair()
        self._wake_sender.setblocking(False)
        # Only open links are listed.
        self._links: dict[ConnectedNode, NodeLink] = {}
        self._to_flush: list[NodeLink] = []
        # For each deployment's number, the callback that waits for a node's Stack.
        self._stack_askers: dict[int, Callable[[tuple[str, messages.Stack] | None], None]] = {}
        self._scheduler = Scheduler(options.max_buffer_bytes)
        self._deployments = Deployments()
        self._task_io = TaskIO(self._scheduler, self._links, self.warning_queue)
        self._replica_io = ReplicaIO(
            self._deployments, self._scheduler, self._links, self._event_loop, self.warning_queue
        )
        self._membership = Membership(
            workers,
            self.local,
            Dialer(
                self._context, key, options, self.stopping, lambda: local.address if local else None
            ),
            self.stopping,
            self._post,
            self._connected,
            self.warning_queue.warn,
        )
        self.status = PoolStatus(self._membership.statuses(), self._membership.folders_read)
        self._thread = threading.Thread(target=self._run, name="rpcloader-io", daemon=True)
        self._thread.start()

    # For other threads. None of these takes a lock, so finalizers may call them.

    def open_deployment(self, spec: DeploymentSpec) -> None:
        self._post(self._deployments.open, spec)

    def close_deployment(self, spec: DeploymentSpec) -> None:
        self._post(self._deployments.close, spec)

    def complete_initial_nodes(self, spec: DeploymentSpec) -> None:
        self._post(spec.records.nodes.close_initial)

    def blame_node(self, spec: DeploymentSpec, node: str, evidence: Evidence) -> None:
        self._post(self._task_io.blame_node, spec.replica_set, node, evidence)

    def set_prefetch_factor(self, spec: DeploymentSpec, prefetch_factor: int | None) -> None:
        self._post(placement.set_prefetch_factor, spec.replica_set, prefetch_factor)

    def set_standard(self, spec: DeploymentSpec, sampled: Sampled) -> None:
        self._post(self._deployments.set_standard, spec, sampled)

    def renew_workers(self, spec: DeploymentSpec, on_ended: Callable[[], None]) -> None:
        self._post(self._replica_io.renew_workers, spec, on_ended)

    def submit(self, tasks: list[Task]) -> None:
        self._post(self._task_io.submit, tasks)

    def submit_soon(self, tasks: list[Task], can_wait: bool) -> None:
        self._post_soon(self._task_io.submit, tasks, can_wait)

    def take(self, task: Task, can_wait: bool) -> None:
        self._post_soon(self._scheduler.take, task, can_wait)

    def close_queue(self, task_queue: TaskQueue) -> None:
        self._post(self._scheduler.close, task_queue)

    def close_dedicated(self, worker: DedicatedWorker) -> None:
        self._post(self._task_io.close_dedicated, worker)

    def call_later(self, delay_s: float, function: Callable[[], object]) -> None:
        """Runs `function` on the I/O thread, unless the pool has been closed by then."""
        self._post(self._event_loop.after, delay_s, function)

    def locate(self, task: Task) -> list[str]:
        """Asks the I/O thread for the names of the nodes that are working on the task."""
        return self._ask(lambda answer: answer([a.load.node.name for a in task.attempts])) or []

    def find_stack(self, spec: DeploymentSpec) -> tuple[str, messages.Stack] | None:
        """Asks the node that has kept the deployment waiting longest for its process's stack."""
        found: tuple[str, messages.Stack] | None = self._ask(partial(self._ask_for_stack, spec))
        return found

    def _ask(self, question: Callable[[Callable[[Any], None]], None]) -> Any:
        """Runs `question` on the I/O thread, and waits for the answer that it passes back."""
        answer: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._post(question, answer.put)
        try:
            return answer.get(timeout=_CLOSE_WAIT_S)
        except queue.Empty:
            return None  # The node is frozen, or the pool is closing.

    def check_alive(self) -> None:
        if self.pid != os.getpid():
            raise RpcLoaderError(
                "this iterator belongs to the process that forked this one; start a new one here"
            )
        if self._failure:
            raise RpcLoaderError(
                f"the pool's I/O thread failed with {self._failure!r}; please report this"
            ) from self._failure
        if self.stopping.is_set():
            raise RpcLoaderError("the pool has been closed")
        if self.supply:
            self.supply.check()

    def attend_to(self, task_queue: TaskQueue) -> None:
        """Runs any commands that were put off, because the queue's consumer is about to wait."""
        self.wake()

    def wake(self) -> None:
        if self._asleep and self._commands and self.pid == os.getpid():
            self._asleep = False
            # The send fails if the socket is full, which wakes the thread too, or is closed.
            with contextlib.suppress(OSError):
                self._wake_sender.send(b"\0")

    def close(self) -> None:
        if self.pid != os.getpid():
            return
        if not self.stopping.is_set():
            self.stopping.set()
            self._post(self._notify)
            # The collector may run a finalizer on one of our own threads.
            if not threading.current_thread().name.startswith("rpcloader-"):
                self._thread.join(_CLOSE_WAIT_S)
                self.output_queue.emit(is_last=True)
        if self.supply:
            self.supply.stop()

    def _post(self, function: Callable[..., object], *args: Any) -> None:
        """Runs `function` on the I/O thread."""
        self._commands.append((function, args))
        self.wake()

    def _post_soon(self, function: Callable[..., object], argument: object, can_wait: bool) -> None:
        """Like `_post`, but spares the wake-up if the thread is about to wake by itself.

        A command that `can_wait` is left until more have gathered, or until the next tick.
        """
        self._commands.append((function, (argument,)))
        if not self._coalescing and not (can_wait and len(self._commands) < _MAX_GATHERED):
            self.wake()

    # The rest runs on the I/O thread.

    def _run(self) -> None:
        try:
            self._event_loop.watch(self._wake_receiver, partial(self._wake_receiver.recv, 4096))
            self._membership.start()
            self._tick()
            while not self.stopping.is_set():
                self._turn()
        except Exception as error:
            logger.exception("the I/O thread failed")
            self._failure = error
        finally:
            self.stopping.set()
            self._notify()
            self._shut_down()

    def _turn(self) -> None:
        self._coalescing = bool(self._commands)
        self._run_commands()
        self._replica_io.act()
        now = time.monotonic()
        busy = self._task_io.act(now)
        while self._to_flush:
            link = self._to_flush.pop()
            if link.open:
                try:
                    link.flush()
                except zmq.Again:
                    self._control_closed(link)
                    busy = True
                else:
                    busy |= self._read(link)
        self._publish()
        self._asleep = True
        deadline = now + _COALESCE_S if self._coalescing else self._scheduler.deadline
        self._event_loop.run_once(0.0 if busy or self._commands else deadline)
        self._asleep = False

    def _run_commands(self) -> None:
        commands = self._commands
        while commands:
            function, args = commands.popleft()
            function(*args)

    def _tick(self) -> None:
        if not self._scheduler.queues:
            self._task_io.recycler.clear()
        now = time.monotonic()
        for link in self._links.values():
            link.keep_open(now)
        self._event_loop.after(_TICK_S, self._tick)

    def _publish(self) -> None:
        old, membership = self.status, self._membership
        deployments = {n: rollout.status() for n, rollout in self._deployments.rollouts.items()}
        nodes = membership.statuses()
        if (
            nodes is not old.nodes
            or membership.folders_read != old.folders_read
            or deployments != old.deployments
        ):
            self.status = PoolStatus(nodes, membership.folders_read, deployments)
            self._notify()

    def _notify(self) -> None:
        for listener in list(self.listeners):
            listener()

    def _connected(self, node: WantedNode, connection: Connection) -> None:
        logger.info("connected to %s", node.name)
        if connection.data_problem:
            self.warning_queue.warn(
                f"can't reach {node.name} on its {connection.data_problem}. Batches take the "
                "encrypted control connection, which is slower. Open that port (--data-port fixes "
                "its number). To use one port without this warning, pass WorkerPool(encrypt=True).",
                topic="data port",
            )
        link = NodeLink(
            node, connection, self._options, self._post, self._to_flush.append, self._lose
        )
        self._links[link.node] = link
        self._event_loop.watch(connection.control, partial(self._read, link))
        self._event_loop.watch(connection.monitor, partial(self._check_monitor, link))
        self._deployments.node_joined(link.node)
        self._read(link)
        self._check_monitor(link)

    def _check_monitor(self, link: NodeLink) -> None:
        if link.open and sockets.has_input(link.connection.monitor):
            self._control_closed(link)

    def _control_closed(self, link: NodeLink) -> None:
        self._read(link)
        self._lose(link, "its connection closed or went silent")

    def _read(self, link: NodeLink) -> bool:
        """Handles the link's waiting messages. Returns whether there were any."""
        self._asleep = heard = False
        try:
            for message in link.receive():
                heard = True
                self._handle(link, message)
        except (ProtocolError, *messages.MALFORMED) as error:
            self._lose(link, f"it broke the protocol: {error}")
            return True
        return heard

    def _handle(self, link: NodeLink, message: messages.ToTrainer) -> None:
        match message:
            case messages.Ready() | messages.Crashed() | messages.Returned():
                self._task_io.handle(link, message)
            case (
                messages.Opened()
                | messages.Resized()
                | messages.NeedSteps()
                | messages.OpenFailed()
                | messages.ReplicaLost()
            ):
                self._replica_io.handle(link, message)
            case messages.WorkersEnded():
                self._replica_io.workers_ended(link, message.number)
            case messages.Warned():
                self.warning_queue.relay(message)
            case messages.Printed() | messages.Logged() | messages.Dropped():
                self.output_queue.add(link.name, message)
            case messages.Stack():
                if asker := self._stack_askers.pop(message.replica, None):
                    asker((link.name, message))
            case messages.Draining():
                link.draining = True
                self._membership.update(link.wanted, state=_DRAINING)
                self._deployments.node_left(link.node, _DRAINING)
                self._replica_io.act()
            case messages.Goodbye():
                self._lose(link, f"it ended the session ({message.reason})")

    def _ask_for_stack(
        self, spec: DeploymentSpec, answer: Callable[[tuple[str, messages.Stack] | None], None]
    ) -> None:
        waiting_since = {
            node: attempt.timed_from
            for node, attempts in self._scheduler.attempts.items()
            for attempt in reversed(attempts.values())
            if attempt.load.replica_set is spec.replica_set
            and attempt.stage is AttemptStage.COMPUTING
            and not attempt.dropped
        }
        if waiting_since:
            node, number = min(waiting_since, key=waiting_since.__getitem__), spec.number
        elif opening := self._deployments.awaited_build(spec):
            node, number = opening.node, opening.spec.number
        else:
            answer(None)
            return
        self._stack_askers[number] = answer
        self._links[node].send(messages.AskStack(number))

    def _lose(self, link: NodeLink, reason: str) -> None:
        if not link.open or self.stopping.is_set():
            return
        level = logging.INFO if link.draining else logging.WARNING
        logger.log(level, "lost %s: %s", link.name, reason)
        self._close_link(link)
        self._deployments.node_left(link.node, reason)
        self._replica_io.act()
        self._replica_io.workers_ended(link)
        self._scheduler.node_lost(link.node, Loss(link.name, reason))
        self._membership.lost(link.wanted, reason)

    def _close_link(self, link: NodeLink) -> None:
        del self._links[link.node]
        self._event_loop.watch(link.connection.control, None)
        self._event_loop.watch(link.connection.monitor, None)
        link.close()

    def _shut_down(self) -> None:
        for link in list(self._links.values()):
            self._close_link(link)
        if self.local:
            self.local.stop()
        self._membership.join_threads(_THREADS_EXIT_WAIT_S)
        while self._commands:
            function, arguments = self._commands.popleft()
            if function == self._scheduler.close:
                function(*arguments)  # The queue's consumer has gone, so free its results.
            for argument in arguments:
                if isinstance(argument, Connection):
                    argument.close()
        for task_queue in list(self._scheduler.queues):
            self._scheduler.abandon(task_queue)
        self._task_io.recycler.limit(0)
        self._event_loop.close()
        self._wake_receiver.close()
        self._wake_sender.close()
        self._context.term()
