"""Decides what follows a failure: try the work again, wait, or raise its error.

Work that raised or crashed may be at fault itself, or its node may be. The user sees the error only
when neither a node's trouble nor chance can explain it. `next_step` is the whole policy, for
batches, streams and probes alike. It is a pure function, so any thread may call it.
"""

import math
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from rpcloader.trainer.scheduling.health import FIRST_PAUSE_S, HINT, PROOF
from rpcloader.trainer.scheduling.placement import LATE_WITHOUT_HISTORY_S
from rpcloader.trainer.scheduling.records import FailedAttempt, Failures, Loss, ReceivedResult

# A crash, unlike an exception, is often chance: the kernel picks a process to kill for memory.
MAX_CRASHES = 3
# An error waits at least this long for a node that is stuck, still building or briefly gone.
PATIENCE_S = 30.0
# An error that looks like a bug waits only this long for an unwell node, so the user sees it soon.
_PATIENCE_WITH_UNWELL_S = 2.0


class NodeStates(NamedTuple):
    """The nodes of a deployment, by name, as they stand for one piece of work."""

    # The nodes that serve, best first.
    serving: Sequence[str]
    # The nodes that are resting or on trial.
    unwell: Container[str] = ()
    # Whether some node is still being built, and whether one has only just stopped serving.
    is_any_arriving: bool = False
    is_any_missing: bool = False
    # The nodes that are trying the work now, and when each began.
    trying: Mapping[str, float] = {}
    # How long an attempt may take before it counts as late. None until some attempt has succeeded.
    late_s: float | None = None


class TryOn(NamedTuple):
    """Try the work on `how_many` of these nodes, which are listed best first."""

    nodes: Sequence[str]
    how_many: int = 1


class WaitUntil(NamedTuple):
    """Ask again at the deadline, or sooner if an attempt ends or the nodes change."""

    deadline: float


class Raise(NamedTuple):
    """The work itself is at fault, and this is the failure to show the user."""

    outcome: ReceivedResult | Loss


NextStep = TryOn | WaitUntil | Raise


class Evidence(NamedTuple):
    """What a failure or a stall says about its node, once another node has done the work."""

    weight: float
    reason: str


def next_step(
    failures: Failures, nodes: NodeStates, now: float, is_due: bool = True
) -> tuple[Failures, NextStep]:
    """Returns the failures to keep from now on, and what to do about them.

    The work first goes to every node that has not had it. If it fails on all of them in a way that
    could pass, the failures are forgotten and every node gets one last round. `is_due` says that
    the consumer is waiting for this work.
    """
    failed = failures.attempts
    if not nodes.serving or not (failed or is_due):
        # Nodes fall ill and recover, so the last round is put off until the work is needed.
        return failures, WaitUntil(math.inf)
    free = [node for node in nodes.serving if node not in nodes.trying]
    nodes_are_suspect = all(_may_be_the_nodes_fault(each, nodes) for each in failed)
    if step := _ask_other_nodes(failed, free, nodes, now, is_due, nodes_are_suspect):
        return failures, step

    may_start_over = bool(free) and nodes_are_suspect and not failures.is_last_round
    if may_start_over and _may_be_a_coincidence(failed, nodes):
        return next_step(Failures(is_last_round=True), nodes, now, is_due)
    if _deserves_another_try([each.outcome for each in failed]):
        return failures, TryOn(free) if free else WaitUntil(math.inf)
    expects_a_node = nodes.is_any_arriving or (nodes.is_any_missing and nodes_are_suspect)
    if expects_a_node and now < failed[0].ended_at + PATIENCE_S:
        return failures, WaitUntil(failed[0].ended_at + PATIENCE_S)
    if may_start_over and (nodes.trying or _had_time_to_recover(failed, now)):
        return next_step(Failures(is_last_round=True), nodes, now, is_due)
    on_healthy_nodes = [each for each in failed if each.node not in nodes.unwell]
    return failures, Raise(_most_telling([each.outcome for each in on_healthy_nodes or failed]))


def _ask_other_nodes(
    failed: Sequence[FailedAttempt],
    free: list[str],
    nodes: NodeStates,
    now: float,
    is_due: bool,
    nodes_are_suspect: bool,
) -> TryOn | WaitUntil | None:
    """Returns None once every node has failed, or has had its time to answer."""
    deadlines = {
        # Work that is not due may be waiting its turn on the node, which is no sign of a hang.
        node: began + _patience_s(node, nodes, nodes_are_suspect) if is_due else math.inf
        for node, began in nodes.trying.items()
    }
    awaited = {node: deadline for node, deadline in deadlines.items() if now < deadline}
    retries = sum(not failed or nodes.trying[node] >= failed[0].ended_at for node in awaited)
    # Due work goes to twice as many nodes each time, so that a bug shows soon on a large pool too.
    wanted = max(1, len(failed)) if is_due else 1
    failed_on = {each.node for each in failed}
    untried = [node for node in free if node not in failed_on]
    if untried and wanted > retries:
        return TryOn(untried, wanted - retries)
    return WaitUntil(min(awaited.values())) if awaited else None


def _patience_s(node: str, nodes: NodeStates, nodes_are_suspect: bool) -> float:
    """How long to wait for `node`. A node that hangs must not hide an error of all the others."""
    if node not in nodes.unwell and nodes.late_s is None:
        return math.inf  # Nothing says yet how long a healthy node needs.
    late_s = LATE_WITHOUT_HISTORY_S if nodes.late_s is None else nodes.late_s
    if node in nodes.unwell and not nodes_are_suspect:
        return max(_PATIENCE_WITH_UNWELL_S, 4 * late_s)
    return max(PATIENCE_S, 10 * late_s)


def _may_be_the_nodes_fault(failure: FailedAttempt, nodes: NodeStates) -> bool:
    """Any other failure looks like a bug, which the user should see at once."""
    outcome = failure.outcome
    return isinstance(outcome, Loss) or is_os_error(outcome) or failure.node in nodes.unwell


def _may_be_a_coincidence(failed: Sequence[FailedAttempt], nodes: NodeStates) -> bool:
    """Whether several nodes may each have failed for a passing reason of its own."""
    is_mixed = len({type(each.outcome) for each in failed}) > 1
    is_in_doubt = is_mixed or any(each.node in nodes.unwell or not each.was_due for each in failed)
    return is_in_doubt and len({each.node for each in failed}) > 1


def _had_time_to_recover(failed: Sequence[FailedAttempt], now: float) -> bool:
    """Whether some failure was followed by a wait, as for a node that was being built."""
    next_starts = [*(each.started_at for each in failed[1:]), now]
    pairs = zip(failed, next_starts, strict=True)
    return any(start - each.ended_at >= FIRST_PAUSE_S for each, start in pairs)


def _deserves_another_try(outcomes: Sequence[ReceivedResult | Loss]) -> bool:
    """Whether chance could explain these failures, so that the same node should try again."""
    if all(isinstance(outcome, Loss) for outcome in outcomes):
        return len(outcomes) < MAX_CRASHES
    return len(outcomes) == 1 and is_os_error(outcomes[0])


def is_os_error(outcome: ReceivedResult | Loss) -> bool:
    failure = None if isinstance(outcome, Loss) else outcome.failure
    return bool(failure and failure.is_os_error)


def _most_telling(outcomes: Sequence[ReceivedResult | Loss]) -> ReceivedResult | Loss:
    """Picks the failure to show: a bug in the user's code before one node's broken mount."""
    raised = [outcome for outcome in outcomes if isinstance(outcome, ReceivedResult)]
    if raised:
        return min(raised, key=is_os_error)
    last = outcomes[-1]
    assert isinstance(last, Loss)
    return last._replace(crashes=len(outcomes))


def evidence_of(outcome: ReceivedResult | Loss) -> Evidence:
    if isinstance(outcome, Loss):
        return Evidence(HINT, f"its workers ended with {outcome.reason} on batches")
    assert outcome.failure
    return Evidence(PROOF, f"it raised {outcome.failure.summary.splitlines()[0]!r} on a batch")
