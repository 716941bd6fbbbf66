"""`seeding="auto"`: finds out whether a dataset's samples depend on the worker that loads them.

They do if new workers with equal seeds agree, and yet a worker with another id, or one that has
loaded another sample first, gives other samples. Samples on which even the new workers disagree are
merely unseeded, and any worker is as good as another for those.
"""

import re
from typing import Any

import msgspec

from rpcloader.net.messages import Fingerprint
from rpcloader.payload import requests
from rpcloader.trainer.client.deployment import Deployment
from rpcloader.trainer.client.fresh_workers import ask_fresh_workers
from rpcloader.trainer.scheduling.records import ReceivedResult
from rpcloader.trainer.scheduling.replica_check import (
    Difference,
    Sampled,
    differences_on_one_node,
    not_repeatable,
)

# The nodes' own probes began before the first batch, and are waited for this long after it.
_PROBES_WAIT_S = 2.0
# An unseeded coin may well fall alike twice.
_REPEATS = 4


def find_dependence(
    deployment: Deployment, loadable_keys: list[Any], timeout_s: float
) -> Difference | None:
    """The field that shows it. `loadable_keys` are those of a batch that has been made."""
    deployment.wait_briefly(
        lambda: deployment.status.sampled or not deployment.status.probing, _PROBES_WAIT_S
    )
    sampled, probe = deployment.status.sampled, deployment.spec.probe
    if sampled is None or probe is None:
        probe = requests.Probe(loadable_keys, spread=False, warm_up=False)
        sampled = _sample(deployment, probe, 1, timeout_s)[0]
    if not differences_on_one_node(sampled.first, sampled.second):
        return None
    # All of them again on one node, as nodes may differ from each other in other ways.
    sampled, *repeats = _sample(deployment, probe, _REPEATS, timeout_s)
    noise = [d for each in repeats for d in differences_on_one_node(sampled.first, each.first)]
    noisy_fields = set(map(_field_of, noise))
    found = differences_on_one_node(sampled.first, sampled.second)
    dependent = [each for each in found if _field_of(each) not in noisy_fields]
    if noise and not dependent and deployment.spec.verify:
        deployment.warn_once("not repeatable", not_repeatable(sampled, noise[0]))
    return dependent[0] if dependent else None


def _sample(
    deployment: Deployment, probe: requests.Probe, count: int, timeout_s: float
) -> list[Sampled]:
    """`count` new workers' samples, each beside those of one with another id and history."""
    asked = [probe._replace(warm_up=True), *[probe] * count]
    outcomes = ask_fresh_workers(deployment, asked, "a few samples", timeout_s)
    # What makes a probe fail on every node is for the batches to report, each in its own place.
    other, *fresh = (
        msgspec.msgpack.decode(outcome.head, type=Fingerprint)
        if isinstance(outcome, ReceivedResult) and not outcome.failure
        else Fingerprint(None, {})
        for outcome in outcomes
    )
    return [Sampled(outcomes[0].node, each, other) for each in fresh]


def _field_of(difference: Difference) -> str:
    """The items of a list count as one field, since an unseeded list may have any length."""
    path = difference.ours.path or difference.theirs.path
    outer, _, inner = path.partition("]")
    return outer + re.sub(r"\[\d+\]", "", inner)
