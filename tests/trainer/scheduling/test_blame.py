"""What follows a failure, as a table of cases for the one function that decides it."""

import math

import pytest

from rpcloader.net.messages import Failure, Timing
from rpcloader.trainer.scheduling.blame import (
    PATIENCE_S,
    NodeStates,
    Raise,
    TryOn,
    WaitUntil,
    next_step,
)
from rpcloader.trainer.scheduling.records import FailedAttempt, Failures, Loss, ReceivedResult


def raised(node, is_os_error=False):
    failure = Failure("an error", "", b"", is_os_error=is_os_error)
    return ReceivedResult(node, "", 1, Timing(), None, failure)


BUG_A, BUG_B, MOUNT_A, MOUNT_B = raised("a"), raised("b"), raised("a", True), raised("b", True)
CRASH_A = Loss("a", "SIGKILL", 1)
A, AB = NodeStates(["a"]), NodeStates(["a", "b"])
B_HANGS = AB._replace(trying={"b": 0.0}, late_s=0.4)
FOR_EVER, LATER = WaitUntil(math.inf), PATIENCE_S + 1

CASES = {
    "a bug on the only node": ([BUG_A], A, 0, Raise(BUG_A)),
    "a bug goes to the other nodes": ([BUG_A], AB, 0, TryOn(["b"])),
    "to twice as many each time": ([BUG_A, BUG_B], NodeStates("abcde"), 0, TryOn([*"cde"], 2)),
    "an OSError may be chance": ([MOUNT_A], A, 0, TryOn(["a"])),
    "but not twice": ([MOUNT_A] * 2, A, 0, Raise(MOUNT_A)),
    "two crashes may be chance": ([CRASH_A] * 2, A, 0, TryOn(["a"])),
    "but not three": ([CRASH_A] * 3, A, 0, Raise(CRASH_A._replace(crashes=3))),
    "a bug is shown before a broken mount": ([MOUNT_A, BUG_B], AB, 0, Raise(BUG_B)),
    "no node serves": ([BUG_A], NodeStates([]), LATER, FOR_EVER),
    "a node is being built": ([BUG_A], A._replace(is_any_arriving=True), 0, WaitUntil(PATIENCE_S)),
    "for too long": ([BUG_A], A._replace(is_any_arriving=True), LATER, Raise(BUG_A)),
    "a bug waits for no missing node": ([BUG_A], A._replace(is_any_missing=True), 0, Raise(BUG_A)),
    "an OSError does": ([MOUNT_A] * 2, A._replace(is_any_missing=True), 0, WaitUntil(PATIENCE_S)),
    "a node has yet to answer": ([BUG_A], B_HANGS, 1, WaitUntil(PATIENCE_S)),
    "and never does": ([BUG_A], B_HANGS, LATER, Raise(BUG_A)),
    "an unwell node gets less time": ([BUG_A], B_HANGS._replace(unwell={"b"}), 3, Raise(BUG_A)),
    "nothing says how long it needs": ([BUG_A], B_HANGS._replace(late_s=None), LATER, FOR_EVER),
}


def failures_of(outcomes, is_last_round=False):
    return Failures(tuple(FailedAttempt(each.node, each, 0, 0) for each in outcomes), is_last_round)


@pytest.mark.parametrize("case", CASES)
def test_the_next_step(case):
    outcomes, nodes, now, expected = CASES[case]
    failures, step = next_step(failures_of(outcomes), nodes, now)
    assert (failures, type(step), step) == (failures_of(outcomes), type(expected), expected)


@pytest.mark.parametrize(
    ("outcomes", "now"), [([CRASH_A, MOUNT_B], 0), ([MOUNT_A, MOUNT_B], 5)], ids=["mixed", "stale"]
)
def test_failures_that_may_pass_get_one_last_round_when_the_work_is_due(outcomes, now):
    failures, step = next_step(failures_of(outcomes), AB, now, is_due=False)
    assert (failures, step) == (Failures(is_last_round=True), FOR_EVER)
    assert next_step(failures, AB, now)[1] == TryOn(["a", "b"])
    assert isinstance(next_step(failures_of(outcomes, True), AB, now)[1], Raise)


def test_work_that_is_not_due_never_gives_up_on_a_node_that_has_it():
    assert next_step(failures_of([BUG_A]), B_HANGS, 1e6, is_due=False)[1] == FOR_EVER
