"""Gets a few samples from new workers on one node, and finds out whether they depend on the worker.

Samples depend on the worker if new workers with equal seeds agree, and yet a worker with another
id, or one that has loaded another sample first, gives other samples. Samples on which even the new
workers disagree are merely unseeded, and any worker is as good as another for those.
"""

from collections.abc import Sequence

import msgspec

from rpcloader.net.messages import Fingerprint
from rpcloader.payload.requests import Probe
from rpcloader.trainer.client.deployment import Deployment
from rpcloader.trainer.client.fresh_workers import ask_fresh_workers
from rpcloader.trainer.scheduling.records import ReceivedResult
from rpcloader.trainer.scheduling.replica_check import (
    Sampled,
    differences,
    not_repeatable,
)

# The nodes' own probes began before the first batch, and are waited for this long after it.
_PROBES_WAIT_S = 2.0
# An unseeded coin toss may well come out the same twice, so a sample is loaded several times.
_REPEATS = 4


def first_samples(
    deployment: Deployment, loadable: Probe, timeout_s: float
) -> tuple[Probe, Sampled]:
    """Returns the samples that the nodes have compared, or else loads those of `loadable`."""
    deployment.wait_briefly(
        lambda: deployment.status.sampled or not deployment.status.probing, _PROBES_WAIT_S
    )
    sampled, probe = deployment.status.sampled, deployment.spec.probe
    if sampled and probe:
        return probe, sampled
    return loadable, sample_twice(deployment, loadable, timeout_s)


def sample_twice(
    deployment: Deployment, probe: Probe, timeout_s: float, node: str | None = None
) -> Sampled:
    node, (first, second) = ask(
        deployment, [probe, probe._replace(warm_up=True)], timeout_s, node=node
    )
    return Sampled(node, first, second)


def ask(
    deployment: Deployment,
    probes: Sequence[Probe],
    timeout_s: float,
    turn: int = 0,
    node: str | None = None,
) -> tuple[str, list[Fingerprint]]:
    """Returns the node that answered, which is `node` if possible, and its answers."""
    outcomes = ask_fresh_workers(deployment, probes, "a few samples", timeout_s, turn, node)
    # A probe's error is not raised here. The batch that has the bad sample raises it in its turn.
    return outcomes[0].node, [
        msgspec.msgpack.decode(outcome.head, type=Fingerprint)
        if isinstance(outcome, ReceivedResult) and not outcome.failure
        else Fingerprint(None, {})
        for outcome in outcomes
    ]


def find_dependence(
    deployment: Deployment, probe: Probe, sampled: Sampled, timeout_s: float
) -> str | None:
    """Returns a field of the samples that depends on the worker, if there is one."""
    if not sampled.varying_fields:
        return None
    # All probes run on one node, as nodes may differ from each other in other ways.
    probes = [probe._replace(warm_up=True), *[probe] * _REPEATS]
    node, (other, first, *repeats) = ask(deployment, probes, timeout_s)
    noise = [each for repeat in repeats for each in differences(first, repeat)]
    noisy_fields = {each.field for each in noise}
    dependent = [each for each in differences(first, other) if each.field not in noisy_fields]
    if noise and not dependent and deployment.spec.verify:
        deployment.warn_once("not repeatable", not_repeatable(node, noise[0]))
    return dependent[0].path if dependent else None
