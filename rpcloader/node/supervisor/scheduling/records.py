"""What a node keeps track of for one replica: its attempts, and the workers that run them."""

from collections import deque
from dataclasses import dataclass, field

from rpcloader.net.messages import InlinePayload, SubmitAttempt
from rpcloader.node.supervisor.scheduling.fair_share import Reservation
from rpcloader.node.supervisor.shared_memory import Upload


@dataclass(eq=False, kw_only=True)
class NodeAttempt(Reservation):
    """A trainer's attempt, from its arrival here until its result is released."""

    message: SubmitAttempt
    request: InlinePayload | Upload
    worker: "WorkerState | None" = None
    # This is set if the attempt was cancelled while running. If the attempt has not ended by then,
    # its worker is replaced.
    stuck_at: float | None = None
    # A worker will still run an attempt that was taken back from its pipeline. A placeholder is a
    # copy that keeps the attempt's place there. The trainer is not told how a placeholder ends.
    is_placeholder: bool = False
    # Whether other workers may load some of the batch's samples.
    is_divided: bool = False
    # Each helper runs a copy of the attempt, which names the original here and is never reported.
    helps: "NodeAttempt | None" = None

    @property
    def is_awaited(self) -> bool:
        return not self.is_placeholder and self.helps is None

    @property
    def has_arrived(self) -> bool:
        return isinstance(self.request, InlinePayload) or self.request.complete

    @property
    def is_cancelled(self) -> bool:
        return self.stuck_at is not None


@dataclass(eq=False)
class WorkerState:
    """The supervisor's record of one worker process."""

    # The worker's place among the replica's shared workers, or None if it is a dedicated one.
    index: int | None
    running: NodeAttempt | None = None
    # Whether the worker has started an attempt, and so may have run the user's code since its fork.
    is_used: bool = False
    # A dedicated worker's attempts, which wait here for their turn.
    backlog: deque[NodeAttempt] = field(default_factory=deque)
    # A shared worker's next attempts, which its process has been sent already.
    pipeline: deque[NodeAttempt] = field(default_factory=deque)
    # Why a dedicated worker's process is gone. Such a worker is never replaced, as its state is
    # lost.
    death: str = ""
