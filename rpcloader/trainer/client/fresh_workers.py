"""Puts questions to workers that are started for the purpose, and end once they have answered."""

import time
from collections.abc import Sequence
from typing import Any

from rpcloader.payload.pickling import pack_request
from rpcloader.trainer.client.deployment import Deployment
from rpcloader.trainer.scheduling import blame
from rpcloader.trainer.scheduling.records import (
    DedicatedWorker,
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
    """The outcomes of one worker for each question, all on one node.

    That is `node` if it can, or else the one whose `turn` it is.
    If no node can answer them all, they are the outcomes of the last node that was tried.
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
    """Asks one node, and further ones while those are late, fail or are lost."""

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
        self._failures: dict[str, list[ReceivedResult | Loss]] = {}
        self._late_at = 0.0

    def advance(self) -> bool:
        """True once `outcomes` are final."""
        for node, tasks in list(self._asked.items()):
            outcomes = [task.outcome for task in tasks]
            if None in outcomes:
                continue
            self._drop(node)
            failed = [each for each in outcomes if isinstance(each, Loss) or _has_raised(each)]
            # The loss of a node says nothing about the questions, which are just asked again.
            own = [each for each in failed if not isinstance(each, Loss) or each.crashes]
            if own or not failed:
                self.outcomes = outcomes
            if not failed:
                return True
            self._failures.setdefault(node, []).extend(own[:1])
        serving = self._deployment.serving_nodes
        hopeful = {n for n in serving if blame.deserves_another_try(self._failures.get(n, []))}
        unasked = hopeful - self._asked.keys()
        if unasked and (not self._asked or time.monotonic() > self._late_at):
            self._ask(unasked)
        return bool(serving and not hopeful and not self._deployment.status.arriving)

    def _ask(self, nodes: set[str]) -> None:
        healthy = nodes - self._deployment.status.unwell.keys()
        names = sorted({name for name in nodes if name == self._first_choice} or healthy or nodes)
        node, queue = names[self._turn % len(names)], self.results.queue
        self._late_at = time.monotonic() + _LATE_AFTER_S * 2 ** len(self._asked)
        self._asked[node] = [
            Task(queue, 0, request, DedicatedWorker(node, is_disposable=True), needs_slot=False)
            for request in self._requests
        ]
        self.results.submit(self._asked[node])

    def _drop(self, node: str) -> None:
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
