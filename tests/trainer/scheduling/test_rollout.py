"""Which nodes get to serve a dataset, and when, with no network."""

import cProfile

import pytest

from rpcloader import DatasetMismatchError, WorkerCrashError
from rpcloader.net.messages import Description, Fingerprint, SampleField
from rpcloader.trainer.scheduling.blame import MAX_CRASHES
from rpcloader.trainer.scheduling.deployment_spec import DeploymentSpec, Phase, Problem
from rpcloader.trainer.scheduling.deployments import Deployments
from rpcloader.trainer.scheduling.health import ConnectedNode
from rpcloader.trainer.scheduling.replica_check import Sampled
from rpcloader.trainer.scheduling.rollout import ReplicaCommand, Warn

BROKEN = Problem("it has no files", FileNotFoundError)


class Pool:
    """Plays the I/O thread. Nodes are named by one letter."""

    def __init__(self, names, steps=("build",), **options):
        self.deployments, self.nodes = Deployments(), {}
        for name in names:
            self.join(name)
        self.spec = self.deploy(steps, **options)

    def join(self, name):
        self.nodes[name] = ConnectedNode(name)
        self.deployments.node_joined(self.nodes[name])

    def deploy(self, steps, **options):
        spec = DeploymentSpec(steps, "while building", **options)
        self.deployments.open(spec)
        return spec

    def report(self, event, name, *arguments, spec=None):
        rollout = self.deployments.rollouts[(spec or self.spec).number]
        getattr(rollout, event)(rollout.replicas[self.nodes[name]], *arguments)
        self.deployments.advance(self.nodes[name])

    def built(self, name, length=10, spec=None):
        self.report("opened", name, 2, Description(length), spec=spec)

    def probed(self, name, label):
        fields = "OSError" if label is None else [SampleField("sample", str(label), label, label)]
        fingerprint = Fingerprint(10, {"0": fields})
        self.report("probed", name, Sampled(name, fingerprint, fingerprint))

    def start_training(self):
        self.spec.records.nodes.close_initial()

    @property
    def status(self):
        return self.deployments.rollouts[self.spec.number].status()

    @property
    def serving(self):
        return "".join(sorted(replica.node.name for replica in self.spec.replica_set.serving))

    def actions(self):
        taken = [*self.deployments.actions]
        self.deployments.actions.clear()
        return [a.text if isinstance(a, Warn) else (a.command, a.replica.node.name) for a in taken]


def test_the_first_replica_serves_at_once_and_the_others_once_they_match_it():
    pool = Pool("abc", probes=("probe",))
    for name in "abc":
        pool.built(name)
    pool.probed("b", 1)
    assert (pool.serving, pool.status.probing, pool.status.arriving) == ("a", 2, 2)
    pool.probed("a", 1)
    assert pool.serving == "ab"
    pool.probed("c", 2)
    assert pool.serving == "ab" and (ReplicaCommand.CLOSE, "c") in pool.actions()
    assert isinstance(pool.status.problem.make_error(), DatasetMismatchError)


def test_a_late_node_is_held_to_an_initial_one_and_only_left_out():
    pool = Pool("a")
    pool.start_training()
    pool.join("b")
    pool.built("b", length=11)
    assert pool.status.replicas["b"].phase is Phase.BUILT
    pool.built("a")
    assert (pool.serving, pool.status.problem) == ("a", None)
    assert "tried again: the dataset has length 11 on b but 10 on a" in pool.actions()[-1]


def test_a_node_that_cannot_build_is_tried_again_with_growing_pauses_if_another_can():
    pool = Pool("ab")
    pool.report("failed", "b", BROKEN)
    pool.report("retry", "b")
    assert (pool.status.failure, pool.status.problem, pool.status.arriving) == (BROKEN, None, 1)
    assert pool.actions().count((ReplicaCommand.OPEN, "b")) == 1
    pool.built("a")
    assert pool.actions() == ["b is left out, and will be tried again: it has no files"]
    replica, pauses = pool.deployments.rollouts[pool.spec.number].replicas[pool.nodes["b"]], []
    for _ in range(3):
        pauses.append(replica.pause_s)
        pool.report("retry", "b")
        assert (ReplicaCommand.OPEN, "b") in pool.actions() and pool.status.arriving == 0
        pool.report("failed", "b", BROKEN)
    assert (pauses, pool.status.unwell) == ([1, 2, 4], {"b": "it has no files"})
    pool.report("retry", "b")
    pool.built("b")
    assert (pool.serving, pool.status.unwell) == ("ab", {})


@pytest.mark.parametrize("unable", "ab")
def test_a_probe_that_raises_is_no_agreement(unable):
    pool = Pool("ab", probes=("probe",))
    for name in "ab":
        pool.built(name)
    for name in "ab":
        pool.probed(name, None if name == unable else 1)
    assert pool.serving == "ab".replace(unable, "") and pool.status.problem is None
    assert "failed with OSError" in pool.status.unwell[unable]


def test_probes_that_raise_everywhere_leave_the_error_to_the_first_batch():
    pool = Pool("ab", probes=("probe",))
    for name in "ab":
        pool.built(name)
        pool.probed(name, None)
    assert pool.serving == "ab"


def test_a_first_replica_that_hangs_in_its_probes_gives_way():
    pool = Pool("ab", probes=("probe",))
    for name in "ab":
        pool.built(name)
    pool.probed("b", 1)
    assert pool.serving == "a" and pool.actions()[-1] == (ReplicaCommand.WAIT_FOR_FIRST, "b")
    pool.deployments.rollouts[pool.spec.number].stop_waiting_for_first()
    assert pool.serving == "b"
    pool.probed("a", 1)
    assert pool.serving == "ab"


def test_a_standard_from_the_trainer_releases_the_replicas_that_wait_for_the_first():
    pool = Pool("ab", probes=("probe",))
    for name in "ab":
        pool.built(name)
    pool.probed("b", 1)
    rollout = pool.deployments.rollouts[pool.spec.number]
    rollout.set_standard(rollout.replicas[pool.nodes["b"]].sampled._replace(node="the trainer"))
    assert pool.serving == "ab"


def test_the_work_of_deploying_grows_in_step_with_the_nodes():
    def calls_to_deploy(count):
        profile = cProfile.Profile()
        pool = Pool([f"node{n}" for n in range(count)], probes=("probe",))
        with profile:
            for step in (pool.built, lambda name: pool.probed(name, 1)):
                for name in reversed(pool.nodes):
                    step(name)
                    assert pool.status.problem is None
        assert pool.status.serving == count
        return sum(entry.callcount for entry in profile.getstats())

    assert calls_to_deploy(1000) < 11 * calls_to_deploy(100)


@pytest.mark.parametrize("has_served", [False, True])
def test_a_template_is_built_again_unless_it_keeps_dying_before_a_result(has_served):
    pool = Pool("a")
    for _ in range(MAX_CRASHES):
        assert pool.actions() == [(ReplicaCommand.OPEN, "a")]
        pool.built("a")
        [load] = pool.spec.replica_set.serving
        load.computing, load.has_served = 1, has_served
        pool.report("lost", "a", "SIGSEGV", False)
        assert load.lost and not pool.serving
    problem = pool.status.failure
    assert problem is None if has_served else isinstance(problem.make_error(), WorkerCrashError)


def test_a_changed_dataset_waits_for_its_parent_which_stays_open_until_it_is_forked():
    pool = Pool("a")
    changed = pool.deploy(("build", "assign"))
    pool.deployments.close(pool.spec)
    assert pool.actions() == [(ReplicaCommand.OPEN, "a")]
    pool.built("a")
    [order] = pool.deployments.actions
    assert (order.replica.spec, order.replica.parent) == (changed, pool.spec)
    pool.actions()
    pool.built("a", spec=changed)
    assert pool.actions() == [(ReplicaCommand.CLOSE, "a")]
    assert [*pool.deployments.rollouts] == [changed.number]


def test_a_published_status_never_changes():
    pool = Pool("ab")
    before = pool.status
    assert pool.status is before
    pool.built("a")
    pool.deployments.node_left(pool.nodes["b"], "a test")
    assert (before.serving, before.arriving, len(before.replicas)) == (0, 2, 2)
    assert (pool.status.serving, pool.status.arriving, [*pool.status.replicas]) == (1, 0, ["a"])
