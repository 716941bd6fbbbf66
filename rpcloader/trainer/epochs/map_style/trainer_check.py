"""Holds a node's samples against those of a fork of the trainer, before an epoch's first batch.

The nodes compare their samples with each other's, so one node stands for all, late ones included.
A library may be patched or a file rewritten at any time, and torch's next workers would see that.
So each later epoch compares a sample or two again, on one node after another.
"""

import logging
import time
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from rpcloader.errors import DatasetMismatchError
from rpcloader.net.messages import Fingerprint
from rpcloader.payload import steps
from rpcloader.payload.requests import Probe
from rpcloader.trainer.client.deployment import Deployment
from rpcloader.trainer.client.trainer_fork import TrainerFork
from rpcloader.trainer.epochs.map_style import probing
from rpcloader.trainer.epochs.map_style.plan import DatasetVersion, MapPlan
from rpcloader.trainer.scheduling.replica_check import Sampled, differences, real_difference

logger = logging.getLogger(__name__)

# A fork of a process with threads may hang on a lock. It gets this long, on top of twice the time
# that the nodes have needed.
_PATIENCE_S = 5.0
_LATER_BUDGET_S = 0.01
_MAX_TOLD_CAUSES = 3


class TrainersDataset(NamedTuple):
    serve: steps.Serve
    # The version that the nodes would be sent now.
    current_version: Callable[[], object]


class TrainerCheck:
    """One epoch's check. The fork works while the nodes start and make the first batch."""

    def __init__(
        self, own: TrainersDataset, version: DatasetVersion, deployment: Deployment, plan: MapPlan
    ) -> None:
        self._own, self._version, self._deployment, self._plan = own, version, deployment, plan
        self._findings, self._began_at = version.findings, time.monotonic()
        checked = self._findings.checked
        self.is_first = checked is None
        probe = _a_few_of(checked, plan.epoch) if checked else deployment.spec.probe
        assert probe
        self._probe, self._fork = probe, self._start(probe)

    def _start(self, probe: Probe) -> TrainerFork:
        env = self._deployment.connections.options.env
        return TrainerFork(self._own.serve, self._version.sent_modules, env, probe)

    def compare_first(self, probe: Probe, sampled: Sampled) -> None:
        if probe is not self._probe:
            self._fork.close()
            self._probe, self._fork = probe, self._start(probe)
        self._findings.ignored_fields |= sampled.varying_fields
        if self._matches(probe, sampled.node, sampled.first):
            loaded = (name for name in probe.keys if sampled.first.has_loaded(name))
            self._findings.checked = probe._replace(
                keys={name: probe.keys[name] for name in loaded}
            )

    def compare_again(self) -> None:
        deployment, checked, timeout_s = (
            self._deployment,
            self._findings.checked,
            self._plan.timeout_s,
        )
        assert checked
        node, [theirs] = probing.ask(deployment, [self._probe], timeout_s, self._plan.epoch)
        standard, ignored = deployment.status.sampled, self._findings.ignored_fields
        is_right = self._matches(checked, node, theirs)
        if is_right and standard and real_difference(standard.first, theirs, ignored):
            # The files have changed for all, and a node that joins now will have the new ones.
            deployment.set_standard(probing.sample_twice(deployment, checked, timeout_s, node))

    def _matches(self, probe: Probe, node: str, theirs: Fingerprint) -> bool:
        """False if there is no verdict. Raises if they differ."""
        ignored = self._findings.ignored_fields
        ours = self._answer_of(self._fork)
        if ours is None or not theirs.has_loaded_any:
            return False
        if real_difference(ours, theirs, ignored) is None:
            return True
        # Both sides again, twice: a field that varies on either side says nothing.
        ours = self._answer_of(self._start(probe._replace(explain=())))
        again = ours and self._answer_of(self._start(probe))
        if ours is None or again is None:
            return False
        explaining = probe._replace(explain=tuple(ours.files))
        sampled = probing.sample_twice(self._deployment, explaining, self._plan.timeout_s, node)
        ignored |= sampled.varying_fields | {each.field for each in differences(ours, again)}
        difference = real_difference(ours, sampled.first, ignored)
        if difference is None:
            return True
        if self._own.current_version() is not self._version:
            return False  # The program has changed its dataset since this epoch began.
        raise DatasetMismatchError(
            f"a node's samples are not those that torch's workers would make here: "
            f"{difference.describe('in a fork of the trainer', f'on {sampled.node}')}. "
            f"{_likely_causes(ours, sampled.first)} If the difference is meant, pass "
            "WorkerPool(verify=False), or --no-verify to `rpcloader run`."
        )

    def _answer_of(self, fork: TrainerFork) -> Fingerprint | None:
        limit_s = _PATIENCE_S + 2 * min(time.monotonic() - self._began_at, 6 * _PATIENCE_S)
        try:
            found = fork.fingerprint(limit_s)
        except TimeoutError:
            found, self._deployment.spec.history.fork_hangs = None, True
            logger.warning(
                "rpcloader: a fork of the trainer loaded no sample in %.0f s, so the nodes are "
                "compared only with each other.",
                limit_s,
            )
        self._findings.trainer_can_load = found is not None
        return found

    def close(self) -> None:
        self._fork.close()


def _a_few_of(probe: Probe, epoch: int) -> Probe:
    """It starts at another sample in each epoch."""
    items = list(probe.keys.items())
    first = epoch % len(items)
    return probe._replace(keys=dict(items[first:] + items[:first]), budget_s=_LATER_BUDGET_S)


def _likely_causes(ours: Fingerprint, theirs: Fingerprint) -> str:
    causes = [
        f"the node {'has another version of' if theirs.files[path] else 'lacks'} the file {path}"
        for path, stamp in ours.files.items()
        if stamp and theirs.files.get(path, stamp) != stamp
    ][:_MAX_TOLD_CAUSES]
    packages = (
        f"the trainer has {name} {version}, and the node {theirs.packages[name]}"
        for name, version in ours.packages.items()
        if theirs.packages.get(name, version) != version
    )
    causes += islice(packages, _MAX_TOLD_CAUSES)
    if causes:
        return f"Likely causes: {'; '.join(causes)}."
    return (
        "No file or package was seen to differ. So look for a library that the program has patched "
        "or configured, a global that is reached by a computed name, or an environment variable: "
        "set those in the pool's `setup` or `env`. Or look for hash() or a set's order, which "
        "differ between processes unless PYTHONHASHSEED=0."
    )
