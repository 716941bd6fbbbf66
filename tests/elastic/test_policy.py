"""What the policy does about jobs that fail, and a scheduler that refuses."""

import itertools

from rpcloader.elastic.pace import Pace
from rpcloader.elastic.policy import LogLine, Policy, ReleaseJobs, RequestJobs
from rpcloader.elastic.provider import Job, JobStage
from rpcloader.net.addresses import Address

RUNNING = Job(JobStage.RUNNING, address=Address("node", 1))
FAILED = Job(JobStage.FAILED, "failed", last_lines="  No module named torch")


class Scheduler:
    """Each job that is asked for is at once what `next_job` is then."""

    def __init__(self, nodes=1):
        self.policy, self.jobs, self.lines = Policy(nodes, nodes, Pace()), {}, []
        self.next_job, self.refusal, self.trouble, self.tries = RUNNING, None, None, 0
        self._clock = itertools.count()

    def run(self, seconds):
        for now in itertools.islice(self._clock, seconds):
            running = [id for id, job in self.jobs.items() if job.address]
            troubles = dict.fromkeys(running if self.trouble else (), self.trouble)
            ready = set(running) - troubles.keys()
            for action in self.policy.decide(now, dict(self.jobs), ready, troubles, None):
                match action:
                    case RequestJobs(nodes):
                        self._submit(nodes, now)
                    case ReleaseJobs(ids):
                        self.jobs = {id: job for id, job in self.jobs.items() if id not in ids}
                    case LogLine(text):
                        self.lines.append(text)
        return self

    def _submit(self, nodes, now):
        for _ in range(nodes):
            self.tries += 1
            if self.refusal:
                self.policy.refused(self.refusal, now)
                return
            self.jobs[str(self.tries)] = self.next_job
            self.policy.submitted()


def test_launchers_that_die_at_the_start_stop_being_submitted():
    scheduler = Scheduler()
    scheduler.next_job = FAILED
    text, is_final = scheduler.run(3600).policy.problem
    assert is_final and text.endswith("No module named torch")
    assert scheduler.tries == 3 and not scheduler.jobs


def test_nodes_that_cannot_be_reached_count_as_failed_starts():
    scheduler = Scheduler()
    scheduler.trouble = "node:1 can't be reached"
    text, is_final = scheduler.run(3600).policy.problem
    assert is_final and "can't be reached" in text and scheduler.tries == 3


def test_a_launcher_that_never_listens_is_replaced():
    scheduler = Scheduler()
    scheduler.next_job = Job(JobStage.RUNNING)
    scheduler.run(2).next_job = RUNNING
    assert scheduler.run(600).jobs == {"2": RUNNING} and "not listening" in scheduler.lines[-1]


def test_a_pool_that_has_worked_keeps_trying_slowly_and_recovers():
    scheduler = Scheduler(nodes=4).run(100)
    scheduler.next_job = FAILED
    scheduler.jobs = dict.fromkeys(scheduler.jobs, Job(JobStage.ENDED, "was pre-empted"))
    assert not scheduler.run(600).policy.problem.is_final
    assert 4 + 4 < scheduler.tries <= 4 + 4 + 3
    scheduler.next_job = RUNNING
    assert list(scheduler.run(400).jobs.values()) == [RUNNING] * 4
    assert scheduler.policy.problem is None


def test_jobs_that_the_scheduler_ends_at_once_are_asked_for_ever_less_often_but_end_no_run():
    scheduler = Scheduler()
    scheduler.next_job = Job(JobStage.ENDED, "was cancelled")
    assert 15 <= scheduler.run(3600).tries <= 20 and scheduler.policy.problem is None
    assert "3 jobs in a row ended as they started" in scheduler.lines[3]
    scheduler.next_job = RUNNING
    assert list(scheduler.run(300).jobs.values()) == [RUNNING]


def test_a_job_in_its_epilog_is_replaced_at_once_unless_it_never_started():
    scheduler = Scheduler().run(100)
    scheduler.jobs["1"] = Job(JobStage.ENDING)
    assert list(scheduler.run(5).jobs) == ["1", "2"]
    scheduler.jobs["1"] = Job(JobStage.ENDED, "was pre-empted")
    assert list(scheduler.run(1).jobs) == ["2"] and scheduler.lines[-1] == "job 1 was pre-empted"

    scheduler = Scheduler()
    scheduler.next_job = Job(JobStage.ENDING)
    assert scheduler.run(100).tries == 1


def test_a_first_refusal_that_may_pass_is_tried_again():
    scheduler = Scheduler()
    scheduler.policy.refused("Socket timed out", 0, may_pass=True)
    assert not scheduler.policy.problem.is_final and not scheduler.run(59).jobs
    assert scheduler.run(2).jobs and scheduler.policy.problem is None


def test_only_a_first_refusal_is_final():
    scheduler = Scheduler()
    scheduler.refusal = "invalid partition"
    assert scheduler.run(600).policy.problem == ("invalid partition", True) and scheduler.tries == 1

    scheduler = Scheduler().run(5)
    scheduler.refusal, scheduler.jobs = "QOSMaxSubmitJobPerUserLimit", {}
    assert not scheduler.run(300).policy.problem.is_final and scheduler.tries == 6
    assert sum("QOSMax" in line for line in scheduler.lines) == 1
    scheduler.refusal = None
    assert len(scheduler.run(61).jobs) == 1 and scheduler.policy.problem is None


def test_a_new_manager_knows_that_the_pool_has_worked():
    record = Scheduler().run(100).policy.track_record
    for refusal, next_job in [("Socket timed out", RUNNING), (None, FAILED)]:
        scheduler = Scheduler()
        scheduler.policy = Policy(1, 1, Pace(), record)
        scheduler.refusal, scheduler.next_job = refusal, next_job
        assert not scheduler.run(600).policy.problem.is_final


def test_a_refusal_is_forgotten_once_no_job_is_missing():
    scheduler = Scheduler().run(5)
    scheduler.policy.refused("QOSMaxSubmitJobPerUserLimit", 5)
    assert scheduler.run(1).policy.problem is None


def test_a_node_is_kept_to_its_end_while_its_successor_is_queued():
    scheduler = Scheduler()
    scheduler.next_job = Job(JobStage.RUNNING, ends_at=1000, address=RUNNING.address)
    scheduler.run(800).next_job = Job(JobStage.QUEUED)
    assert list(scheduler.jobs) == ["1"] and list(scheduler.run(190).jobs) == ["1", "2"]
    scheduler.jobs["2"] = RUNNING
    assert list(scheduler.run(1).jobs) == ["2"]
