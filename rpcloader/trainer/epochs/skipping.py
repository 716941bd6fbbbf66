"""`skip_errors`: finds the samples that make a batch fail, so that it can be made without them."""

from collections.abc import Container, Iterable
from contextlib import closing
from dataclasses import dataclass
from itertools import count
from typing import Any

from rpcloader.payload import requests
from rpcloader.payload.pickling import pack_request
from rpcloader.trainer.client import calls
from rpcloader.trainer.client.deployment import Deployment
from rpcloader.trainer.scheduling.records import Loss, ReceivedResult


@dataclass(frozen=True)
class SkippedSample:
    """A sample that failed on every node, and was left out of its batch."""

    epoch: int
    # The position of the sample's batch in the epoch.
    position: int
    index: Any
    cause: str


def cause_of(outcome: object) -> str | None:
    """Returns why a task failed, if its samples may be the reason."""
    if isinstance(outcome, Loss):
        return f"its worker ended with {outcome.reason}" if outcome.crashes else None
    if isinstance(outcome, ReceivedResult) and outcome.failure:
        return outcome.failure.summary
    return None


def find_bad_samples(
    deployment: Deployment, batch: requests.Batch, what: str, timeout_s: float
) -> dict[int, str]:
    """Tries each sample by itself, and returns the causes of those that fail, by their row."""
    alone = (
        batch._replace(indices=[index], places=[place])
        for place, index in zip(batch.places or count(), batch.indices, strict=False)
    )
    trials = [(pack_request(requests.TrySample(each)).snapshot(), None) for each in alone]
    with closing(deployment.result_queue(retry_errors=True)) as results:
        outcomes = calls.outcomes_of(
            deployment, results, trials, lambda _: f"the samples of {what}", timeout_s
        )
        return {row: cause for row, cause in enumerate(map(cause_of, outcomes)) if cause}


def without(items: Iterable[Any], rows: Container[int]) -> list[Any]:
    return [item for row, item in enumerate(items) if row not in rows]
