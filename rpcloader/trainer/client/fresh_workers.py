"""Puts questions to workers that are started for the purpose, and end once they have answered."""

import time
from collections.abc import Sequence
from typing import Any

from rpcloader.payload.pickling import pack_request
from rpcloader.trainer.client.deployment import Deployment
from rpcloader.trainer.scheduling import blame
from rpcloader.trainer.scheduling.records import (
    DedicatedWorker,
    FailedAttempt,
    Failures,
    Loss,
    ReceivedResult,
    Task,
)

# After this long, and then after twice as long each time, one more node is asked as well.
_LATE_AFTER_S = 2.0


def ask_fresh_workers(
    deployment: Deployment,
    questions: Sequence[object],
    what: str,
    timeout_s: float,
    turn: int = 0,
    node: str | None = None,
) -> list[Any]:
    """Returns the outcomes of one new worker for each question, all on one node.

    That node is `node` if possible, or else the one whose `turn` it is. If no node can answer all
    the questions, the outcomes are those of the node whose failure is the most telling.
    """
    inquiry = _Inquiry(deployment, questions, turn, node)
    # As at the start, a loader's timeout is for batches, and so gets connect_timeout on top.
    allowance_s = timeout_s and timeout_s + deployment.connections.options.connect_timeout
    try:
        deployment.wait(inquiry.results, inquiry.advance, lambda: what, allowance_s)
        return inquiry.outcomes
    finally:
        inquiry.close()


class _Inquiry:
    """Asks one node, and further nodes if it is late, fails or is lost."""

    def __init__(
        self,
        deployment: Deployment,
        questions: Sequence[object],
        turn: int,
        first_choice: str | None,
    ) -> None:
        self.results = deployment.result_queue(retry=False)
        self.outcomes: list[Any] = []
        self._deployment, self._turn, self._first_choice = deployment, turn, first_choice
        self._requests = [pack_request(question).snapshot() for question in questions]
        self._asked: dict[str, list[Task]] = {}
        self._asked_at: dict[str, float] = {}
        self._failures = Failures()
        self._failed_outcomes: dict[str, list[Any]] = {}

    def advance(self) -> bool:
        """Returns True once `outcomes` is final."""
        for node, tasks in list(self._asked.items()):
            outcomes = [task.outcome for task in tasks]
            if None not in outcomes and self._answered(node, outcomes):
                return True
        self._failures, step = self._deployment.next_step(self._failures, self._asked_at)
        if isinstance(step, blame.Raise):
            self.outcomes = self._failed_outcomes[step.outcome.node]
            return True
        if isinstance(step, blame.TryOn):
            self._ask(set(step.nodes))
        elif self._is_late():
            failed_on = {failed.node for failed in self._failures.attempts}
            if unasked := self._deployment.serving_nodes - self._asked.keys() - failed_on:
                self._ask(unasked)
        return False

    def _answered(self, node: str, outcomes: list[Any]) -> bool:
        """Records the node's outcomes. Returns whether it has answered every question."""
        asked_at = self._asked_at[node]
        self._drop(node)
        failed = [each for each in outcomes if isinstance(each, Loss) or _has_raised(each)]
        # The loss of a node says nothing about the questions, which are just asked again.
        if own := [each for each in failed if not isinstance(each, Loss) or each.crashes]:
            attempt = FailedAttempt(node, own[0], asked_at, time.monotonic())
            self._failures, self._failed_outcomes[node] = self._failures.plus(attempt), outcomes
        self.outcomes = outcomes
        return not failed

    def _is_late(self) -> bool:
        times = self._asked_at.values()
        return bool(times) and time.monotonic() > max(times) + _LATE_AFTER_S * 2 ** (len(times) - 1)

    def _ask(self, nodes: set[str]) -> None:
        healthy = nodes - self._deployment.status.rested.keys()
        names = sorted({name for name in nodes if name == self._first_choice} or healthy or nodes)
        node, queue = names[self._turn % len(names)], self.results.queue
        self._asked_at[node] = time.monotonic()
        self._asked[node] = [
            Task(queue, 0, request, DedicatedWorker(node, is_disposable=True), needs_slot=False)
            for request in self._requests
        ]
        self.results.submit(self._asked[node])

    def _drop(self, node: str) -> None:
        del self._asked_at[node]
        for task in self._asked.pop(node):
            assert task.worker
            self.results.take(task)
            self._deployment.close_dedicated(task.worker)

    def close(self) -> None:
        for node in list(self._asked):
            self._drop(node)
        self.results.close()


def _has_raised(outcome: object) -> bool:
    return isinstance(outcome, ReceivedResult) and outcome.failure is not None
