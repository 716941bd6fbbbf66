"""Decides whether a task that raised or crashed is at fault itself, or its nodes are."""

from collections.abc import Sequence
from typing import NamedTuple

from rpcloader.trainer.scheduling.health import HINT, PROOF, Condition
from rpcloader.trainer.scheduling.records import FailedAttempt, Loss, ReceivedResult

# A crash, unlike an exception, is often chance: the kernel picks a process to kill for memory.
MAX_CRASHES = 3


class Evidence(NamedTuple):
    """What a failure says about its node, once the task has worked on another."""

    weight: float
    reason: str


def evidence_of(outcome: ReceivedResult | Loss) -> Evidence:
    if isinstance(outcome, Loss):
        return Evidence(HINT, f"its workers ended with {outcome.reason} on batches")
    assert outcome.failure
    return Evidence(PROOF, f"it raised {outcome.failure.summary.splitlines()[0]!r} on a batch")


def deserves_another_try(outcomes: Sequence[ReceivedResult | Loss]) -> bool:
    """For a task that has failed on every node, whether one of them should try again."""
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


def deserves_another_round(failures: Sequence[FailedAttempt]) -> bool:
    """For a task that has failed on several nodes, perhaps on each for a reason of that node's."""
    is_mixed = len({type(failure.outcome) for failure in failures}) > 1
    is_any_unwell = any(f.replica.health.condition is not Condition.HEALTHY for f in failures)
    is_on_several = len({failure.replica.health for failure in failures}) > 1
    is_in_doubt = is_mixed or is_any_unwell or not all(failure.was_due for failure in failures)
    return is_on_several and is_in_doubt and looks_like_a_nodes_fault(failures)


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
