"""Decides whether a task that raised or crashed is at fault itself, or its nodes are."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from rpcloader.trainer.scheduling.health import HINT, PROOF, Condition
from rpcloader.trainer.scheduling.records import FailedAttempt, Loss, ReceivedResult, Task

# A crash, unlike an exception, is often chance: the kernel picks a process to kill for memory.
MAX_CRASHES = 3
# How long an error waits for the word of a node that is stuck or still building, at least.
PATIENCE_S = 30.0


class NextStep(enum.Enum):
    """What follows when a task has failed on every node that serves."""

    # It is tried on each node once more, when it is due.
    LAST_ROUND = enum.auto()
    # It is tried once more now, on the best node.
    ANOTHER_TRY = enum.auto()
    # It waits for a node that is being built, or that may be back in a moment.
    ANOTHER_NODE = enum.auto()
    # The failure is its own, and the consumer is told.
    ERROR = enum.auto()


class Evidence(NamedTuple):
    """What a failure says about its node, once the task has worked on another."""

    weight: float
    reason: str


def evidence_of(outcome: ReceivedResult | Loss) -> Evidence:
    if isinstance(outcome, Loss):
        return Evidence(HINT, f"its workers ended with {outcome.reason} on batches")
    assert outcome.failure
    return Evidence(PROOF, f"it raised {outcome.failure.summary.splitlines()[0]!r} on a batch")


def next_step_for(task: Task, now: float) -> NextStep:
    """A failure is the task's own only once no node's trouble, nor chance, can explain it."""
    failures, replica_set = task.failures, task.queue.replica_set
    nodes_are_suspect = looks_like_a_nodes_fault(failures)
    if nodes_are_suspect and not task.is_in_last_round and _may_be_a_coincidence(failures):
        return NextStep.LAST_ROUND
    if deserves_another_try([failure.outcome for failure in failures]):
        return NextStep.ANOTHER_TRY
    expects_node = replica_set.arriving or (replica_set.missing and nodes_are_suspect)
    if expects_node and now < failures[0].ended_at + PATIENCE_S:
        return NextStep.ANOTHER_NODE
    if nodes_are_suspect and task.was_parked and not task.is_in_last_round:
        return NextStep.LAST_ROUND  # They may have recovered during the wait.
    return NextStep.ERROR


def deserves_another_try(outcomes: Sequence[ReceivedResult | Loss]) -> bool:
    """Whether chance could explain these failures, so that the same node should try again."""
    if all(isinstance(outcome, Loss) for outcome in outcomes):
        return len(outcomes) < MAX_CRASHES
    return len(outcomes) == 1 and is_os_error(outcomes[0])


def looks_like_a_nodes_fault(failures: Sequence[FailedAttempt]) -> bool:
    """Rather than like a bug, which the user should see at once."""
    return all(
        isinstance(failure.outcome, Loss)
        or is_os_error(failure.outcome)
        or failure.replica.health.condition is not Condition.HEALTHY
        for failure in failures
    )


def _may_be_a_coincidence(failures: Sequence[FailedAttempt]) -> bool:
    """Whether several nodes may each have failed for a reason of its own, which can pass."""
    is_mixed = len({type(failure.outcome) for failure in failures}) > 1
    is_any_unwell = any(f.replica.health.condition is not Condition.HEALTHY for f in failures)
    is_on_several = len({failure.replica.health for failure in failures}) > 1
    is_in_doubt = is_mixed or is_any_unwell or not all(failure.was_due for failure in failures)
    return is_on_several and is_in_doubt


def is_os_error(outcome: ReceivedResult | Loss) -> bool:
    failure = None if isinstance(outcome, Loss) else outcome.failure
    return bool(failure and failure.is_os_error)


def most_telling(outcomes: Sequence[ReceivedResult | Loss]) -> ReceivedResult | Loss:
    """For the user, who should see the bug in the code and not one node's broken mount."""
    raised = [outcome for outcome in outcomes if isinstance(outcome, ReceivedResult)]
    if raised:
        return min(raised, key=is_os_error)
    last = outcomes[-1]
    assert isinstance(last, Loss)
    return last._replace(crashes=len(outcomes))


def verdict_on(failures: Sequence[FailedAttempt]) -> ReceivedResult | Loss:
    """The most telling failure on a healthy node, if there was one."""
    trusted = [f for f in failures if f.replica.health.condition is Condition.HEALTHY]
    return most_telling([failure.outcome for failure in trusted or failures])
