"""Gets a replica's template process built, by its own steps or from another rank's template.

The ranks of one job give equal builds one `build_key`. The first to come builds, and the others
wait and are then forked from it, so that they share its memory. If the build reads the rank, each
builds its own. A fork outlives its source, so any rank may die.
"""

import time
from collections.abc import Callable, Iterable
from typing import Protocol

from rpcloader.net import messages
from rpcloader.net.messages import Description, InlinePayload, Message
from rpcloader.node.shared import commands
from rpcloader.node.supervisor.children import ChildProcess
from rpcloader.node.supervisor.shared_memory import Upload

StepPayload = InlinePayload | Upload
# A rank that asks later than this builds its own, since the files may have changed.
SHARED_FOR_S = 60.0


class Owner(Protocol):
    """The replica, as its template sees it."""

    def fork(
        self,
        parent: ChildProcess | None,
        on_report: Callable[[commands.Report], None],
        on_exit: Callable[[int | None], None],
    ) -> ChildProcess: ...

    def siblings(self) -> Iterable["Template"]:
        """Returns the templates of all replicas on the node."""

    def tell_trainer(self, message: Message) -> None: ...

    def discard(self, step: StepPayload) -> None: ...

    def template_built(self, description: Description | None) -> None: ...

    def template_failed(self, report: Message) -> None: ...

    def template_exited(self, code: int | None) -> None: ...


class Template:
    """Builds one replica's template process.

    It tells its owner once that the process is built, or that the build has failed or exited.

    An isolated replica has no template process. Its Template only keeps the steps, which each
    worker then applies.
    """

    def __init__(
        self, owner: Owner, request: messages.OpenReplica, steps: list[StepPayload]
    ) -> None:
        self.process: ChildProcess | None = None
        # When the dataset was built. For a fork of another rank's template, that rank's time
        # counts.
        self.built_at: float | None = None
        # Whether the trainer has been asked for more steps, and has yet to send them.
        self.needs_steps = False
        self._owner, self._request, self._steps = owner, request, steps
        self._has_more = request.has_more
        self._parent: Template | None = None
        self._source_built_at: float | None = None
        self._has_read_rank = self._is_closed = False
        self._waiters: list[Template] = []

    def build(self, parent: "Template | None") -> None:
        """Starts the build. `parent` holds an earlier version of the dataset, if there is one."""
        self._parent, self._has_read_rank = parent, bool(parent and parent._has_read_rank)
        self._start()

    def add_steps(self, steps: list[StepPayload], has_more: bool) -> None:
        self._steps += steps
        self._has_more, self.needs_steps = has_more, False
        self._await_uploads()

    def send_steps(self, process: ChildProcess) -> None:
        for step in self._steps:
            payload, descriptors = for_child(step)
            process.send(commands.ApplyStep(payload), descriptors)

    def close(self) -> None:
        self._is_closed = True
        if self.process:
            self.process.kill()
        self._drop_steps()
        self._release_waiters()

    def _start(self) -> None:
        request, source, parent = self._request, self._source(), self._parent
        if source and source.built_at is None:
            source._waiters.append(self)
            return
        if source:
            assert request.rank_step
            self._drop_steps()
            self._steps, self._has_more = [request.rank_step], False
            parent, self._source_built_at = source, source.built_at
        elif parent and parent._is_closed:
            lost = messages.ReplicaLost(request.replica, "the loss of its parent", False)
            self._owner.template_failed(lost)
            return
        self._parent = None
        if not request.isolated:
            forker = parent.process if parent else None
            self.process = self._owner.fork(forker, self._reported, self._owner.template_exited)
        self._await_uploads()

    def _source(self) -> "Template | None":
        """Returns a template that holds the same build, or else one that is making it."""
        key, now = self._request.build_key, time.monotonic()
        if not key or self._request.rank_step is None:
            return None
        alike = [t for t in self._owner.siblings() if t._request.build_key == key]
        if any(template._has_read_rank for template in alike):
            return None
        usable = [
            template
            for template in alike
            if template.process
            and not template._is_closed
            and now < (template.built_at or template._source_built_at or now) + SHARED_FOR_S
        ]
        return min(usable, key=lambda template: template.built_at is None, default=None)

    def _release_waiters(self) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter._is_closed:
                waiter._start()

    def _await_uploads(self) -> None:
        if self._is_closed:
            return
        for step in self._steps:
            if isinstance(step, Upload) and not step.complete:
                step.when_complete(self._await_uploads)
                return
        if self.process and (self._steps or not self._has_more):
            self.send_steps(self.process)
            self.process.send(commands.Describe(is_complete=not self._has_more))
        else:
            self._go_on(None)

    def _reported(self, report: commands.Report) -> None:
        if isinstance(report, commands.ReadRank):
            self._has_read_rank = True
            # The waiting ranks must start their own builds now, as this build may be waiting for
            # them.
            self._release_waiters()
        elif isinstance(report, commands.StepsApplied):
            self._drop_steps()
            if report.failure:
                failed = messages.OpenFailed(self._request.replica, report.failure)
                self._owner.template_failed(failed)
            else:
                self._go_on(report.outcome)
        elif isinstance(report, messages.Warned | messages.Output):
            self._owner.tell_trainer(report)

    def _go_on(self, description: Description | None) -> None:
        if self._has_more:
            self.needs_steps = True
            self._owner.tell_trainer(messages.NeedSteps(self._request.replica))
            return
        self.built_at = self._source_built_at or time.monotonic()
        self._owner.template_built(description)
        self._release_waiters()

    def _drop_steps(self) -> None:
        for step in self._steps:
            self._owner.discard(step)
        self._steps = []


def for_child(payload: StepPayload) -> tuple[InlinePayload | commands.UploadedPayload, list[int]]:
    """Returns what stands for `payload` in a command, and the descriptors that go with it."""
    if isinstance(payload, Upload):
        return payload.sizes, [payload.file.fd]
    return payload, []
