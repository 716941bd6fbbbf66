"""Compares a node's samples with those of a fork of the trainer, before an epoch's first batch.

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
from rpcloader.payload.exceptions import FILES_ARE_NOT_SENT
from rpcloader.payload.requests import Probe
from rpcloader.trainer.client.deployment import Deployment
from rpcloader.trainer.client.trainer_fork import TrainerFork
from rpcloader.trainer.epochs.map_style import probing
from rpcloader.trainer.epochs.map_style.plan import DatasetVersion, MapPlan
from rpcloader.trainer.scheduling.replica_check import Sampled, differences, real_difference

logger = logging.getLogger(__name__)

# A fork of a process with threads may hang on a lock. The fork gets this long, on top of twice the
# time that the nodes have needed.
_PATIENCE_S = 5.0
_LATER_BUDGET_S = 0.01
_MAX_TOLD_CAUSES = 3


class TrainersDataset(NamedTuple):
    serve: steps.Serve
    # Returns the version of the dataset that the nodes would be sent now.
    current_version: Callable[[], object]
    # Whether torch's workers take over after a mismatch. If not, a node's own error says more.
    can_fall_back: bool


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
        env, shared = self._deployment.connections.options.env, self._deployment.shared_values
        return TrainerFork(self._own.serve, self._version.sent_modules, env, probe, shared)

    def compare_first(self, probe: Probe, sampled: Sampled) -> None:
        deployment, findings = self._deployment, self._findings
        if probe is not self._probe:
            self._fork.close()
            self._probe, self._fork = probe, self._start(probe)
        ours = self._answer_of(self._fork)
        if ours is None or not self._matches(ours, probe, sampled.node, sampled.first):
            return
        if sampled.varying_fields - findings.ignored_fields:
            # The nodes have not compared the fields that depend on the worker with each other.
            deployment.set_standard(
                sampled._replace(noisy_fields=frozenset(findings.ignored_fields))
            )
            for name in sorted(deployment.serving_nodes - {sampled.node}):
                node, [theirs] = probing.ask(deployment, [probe], self._plan.timeout_s, node=name)
                self._matches(ours, probe, node, theirs)
        loaded = filter(sampled.first.has_loaded, probe.keys)
        findings.checked = probe._replace(keys={name: probe.keys[name] for name in loaded})

    def compare_again(self) -> None:
        deployment, checked, plan = self._deployment, self._findings.checked, self._plan
        assert checked
        node, [theirs] = probing.ask(deployment, [self._probe], plan.timeout_s, plan.epoch)
        ours, standard = self._answer_of(self._fork), deployment.status.sampled
        if not (ours and self._matches(ours, self._probe, node, theirs) and standard):
            return
        if real_difference(standard.first, theirs, standard.varying_fields):
            # The files have changed for everyone, and a node that joins now will have the new ones.
            sampled = probing.sample_twice(deployment, checked, plan.timeout_s, node)
            deployment.set_standard(sampled._replace(noisy_fields=standard.noisy_fields))

    def explain_failure(self, probe: Probe) -> None:
        """Raises if the trainer can load a first batch that has failed on every node."""
        ours = self._answer_of(self._start(probe._replace(explain=())))
        if ours is None or not all(map(ours.has_loaded, ours.samples)):
            return
        explaining = probe._replace(explain=tuple(ours.files))
        node, [theirs] = probing.ask(self._deployment, [explaining], self._plan.timeout_s)
        for name in ours.samples:
            if isinstance(error := theirs.samples.get(name), str):
                finding = (
                    f"index {name} loads in a fork of the trainer, but on {node} it raises {error}"
                )
                raise _mismatch(finding, ours, theirs)

    def _matches(self, ours: Fingerprint, probe: Probe, node: str, theirs: Fingerprint) -> bool:
        """Raises if the samples differ, and returns False if they can't be compared."""
        ignored = self._findings.ignored_fields
        if not theirs.has_loaded_any:
            return False
        if real_difference(ours, theirs, ignored) is None:
            return True
        # Both sides load again, since a field on which two equal workers disagree says nothing.
        explained = self._answer_of(self._start(probe._replace(explain=())))
        if explained is None:
            return False
        probes = [probe._replace(explain=tuple(explained.files)), probe, probe]
        node, (theirs, *repeats) = probing.ask(
            self._deployment, probes, self._plan.timeout_s, node=node
        )
        for one, other in [(explained, ours), *((theirs, repeat) for repeat in repeats)]:
            ignored.update(each.field for each in differences(one, other))
        difference = real_difference(explained, theirs, ignored)
        if difference is None:
            return True
        if self._own.current_version() is not self._version:
            return False  # The program has changed its dataset since this epoch began.
        raise _mismatch(
            difference.describe("in a fork of the trainer", f"on {node}"), explained, theirs
        )

    def _answer_of(self, fork: TrainerFork) -> Fingerprint | None:
        limit_s = _PATIENCE_S + 2 * min(time.monotonic() - self._began_at, 6 * _PATIENCE_S)
        try:
            found = fork.fingerprint(limit_s)
        except TimeoutError:
            found, self._deployment.spec.records.fork_hangs = None, True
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
    """Returns a quick probe, which starts at another sample in each epoch."""
    items = list(probe.keys.items())
    first = epoch % len(items)
    return probe._replace(keys=dict(items[first:] + items[:first]), budget_s=_LATER_BUDGET_S)


def _mismatch(finding: str, ours: Fingerprint, theirs: Fingerprint) -> DatasetMismatchError:
    return DatasetMismatchError(
        f"a node's samples are not those that torch's workers would make here: {finding}. "
        f"{_likely_causes(ours, theirs)} If the difference is meant, pass "
        "WorkerPool(verify=False)."
    )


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
        lacks_a_file = any(
            stamp and not theirs.files.get(p, stamp) for p, stamp in ours.files.items()
        )
        remedy = f" The trainer has what the node lacks. {FILES_ARE_NOT_SENT}" * lacks_a_file
        return f"Likely causes: {'; '.join(causes)}.{remedy}"
    return (
        "No file or package was seen to differ. So look for a library that the program has patched "
        "or configured, a global that is reached by a computed name, or an environment variable: "
        "set those in the pool's `setup` or `env`. Or look for hash() or a set's order, which "
        "differ between processes unless PYTHONHASHSEED=0."
    )
