"""Gives each random generator the key that an epoch's batches seed it from.

A key stands for the state that the generator has in torch's worker 0 as the epoch starts, so it is
mostly that state's digest. But a generator that was never seeded has another state on each node,
and in each process that resumes the run. So one node's digests serve for all, and a generator keeps
its first key, in checkpoints too, for as long as the program leaves it alone.
"""

from dataclasses import dataclass, field

import msgspec

from rpcloader.net.messages import GeneratorState
from rpcloader.payload import requests
from rpcloader.torch_compat.seeding import derive_seed
from rpcloader.trainer.client.deployment import Deployment
from rpcloader.trainer.client.fresh_workers import ask_fresh_workers
from rpcloader.trainer.client.result_queue import unpack
from rpcloader.trainer.epochs.map_style.plan import MapPlan, VersionFindings

_WHAT = "the start of a worker"


@dataclass
class GeneratorKeys:
    """What a loader remembers of its dataset's generators from epoch to epoch, by their names."""

    first_keys: dict[str, int] = field(default_factory=dict)
    # The generators that `worker_init_fn` seeds differently each time, as from the clock. This is
    # None until it has been found out.
    unseeded: set[str] | None = None
    # How long `worker_init_fn` took when it last ran.
    init_s: float = 0.0

    def for_epoch(
        self, deployment: Deployment, findings: VersionFindings, plan: MapPlan
    ) -> dict[str, int]:
        keys = {}
        for state in self._states(deployment, findings, plan):
            name, key = state.name, state.digest
            if state.origin == "worker_init_fn" and name in (self.unseeded or ()):
                key = derive_seed(plan.base_seed, plan.rank, name)
            elif state.origin == "dataset" and key not in findings.changed_in_trainer:
                key = self.first_keys.setdefault(name, key)
            else:
                # The program seeds this generator, and will do so in a resumed run too.
                self.first_keys.pop(name, None)
            keys[name] = key
        return keys

    def _states(
        self, deployment: Deployment, findings: VersionFindings, plan: MapPlan
    ) -> list[GeneratorState]:
        description = deployment.status.description
        if description and description.generators is not None:
            return description.generators
        if findings.generators and findings.generators[0] == plan.base_seed:
            return findings.generators[1]
        asked = [requests.FindGenerators(plan.base_seed)] * (2 if self.unseeded is None else 1)
        outcomes = ask_fresh_workers(deployment, asked, _WHAT, plan.timeout_s, plan.rank)
        answers = [
            msgspec.msgpack.decode(unpack(outcome, _WHAT), type=list[GeneratorState])
            for outcome in outcomes
        ]
        if self.unseeded is None:
            self.unseeded = {state.name for state in answers[0] if state not in answers[1]}
        self.init_s = outcomes[0].timing.total_s
        findings.generators = plan.base_seed, answers[0]
        return answers[0]
