"""All that a pool needs from a scheduler. Where a job runs is the scheduler's business."""

import enum
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol

from rpcloader.net.addresses import Address


class ProviderError(Exception):
    """The scheduler has refused or not answered. The message quotes the scheduler."""


class PassingError(ProviderError):
    """The same request may well succeed later, as after a timeout or at a limit on queued jobs."""


class FinalError(ProviderError):
    """No job can ever start, so the pool gives up."""


class JobStage(enum.Enum):
    QUEUED = enum.auto()
    RUNNING = enum.auto()
    # The job's launcher is gone or going, and the scheduler has yet to say why.
    ENDING = enum.auto()
    # The scheduler ended the job, as for a time limit, pre-emption or a lost machine.
    ENDED = enum.auto()
    # The job ended by its own fault.
    FAILED = enum.auto()


@dataclass(frozen=True)
class Job:
    """One allocation, as the scheduler last described it."""

    stage: JobStage
    # Why the job waits, or how it ended.
    reason: str = ""
    # The job's CPUs, or 0 if they are not known yet.
    cpus: int = 0
    # The job's time limit, on the clock that `jobs` is given.
    ends_at: float = math.inf
    # This is set while the job's launcher listens.
    address: Address | None = None
    # The end of a failed launcher's log.
    last_lines: str = ""


class Provider(Protocol):
    """A scheduler's adapter. It knows only the jobs that it has submitted and not yet released.

    The user sees what a provider's module logs, from any thread.
    """

    def submit(self) -> str:
        """Asks for one node, and returns the job's id. Raises ProviderError."""

    def jobs(self, now: float, in_doubt: bool) -> dict[str, Job]:
        """Returns the jobs by id, or raises ProviderError. `in_doubt` means a node is silent."""

    def release(self, ids: Collection[str]) -> None:
        """Ends these jobs unless they have ended, and forgets them. Raises ProviderError."""

    def close(self) -> None:
        """Ends all of its jobs. Raises ProviderError."""
