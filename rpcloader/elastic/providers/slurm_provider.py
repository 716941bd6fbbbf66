"""The Provider for SLURM: one batch job for each node, through sbatch, squeue and scancel."""

import logging
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from rpcloader.elastic import folder
from rpcloader.elastic.provider import Job, JobStage, PassingError, ProviderError
from rpcloader.elastic.providers.sbatch_flags import cluster_in
from rpcloader.net.addresses import Address
from rpcloader.system.launcher_process import PACKAGE, python_path
from rpcloader.system.text import last_lines, plain

logger = logging.getLogger(__name__)

_COMMAND_TIMEOUT_S = 120.0
# A trainer's own job sets these variables, which would change the pool's jobs or hide them.
_DROPPED = re.compile(r"(SLURM|SRUN|SQUEUE|SCANCEL)_.*|SBATCH_(ARRAY_INX|WAIT|ERROR|CLUSTERS)")
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
_TIME_LEFT = re.compile(r"(?:(?:([0-9]+)-)?([0-9]+):)?([0-9]+):([0-9]+)")
_ENDINGS = {
    "TIMEOUT": (JobStage.ENDED, "reached its time limit"),
    "PREEMPTED": (JobStage.ENDED, "was pre-empted"),
    "SUSPENDED": (JobStage.ENDED, "was suspended"),
    "CANCELLED": (JobStage.ENDED, "was cancelled"),
    "NODE_FAIL": (JobStage.ENDED, "lost its machine"),
    "BOOT_FAIL": (JobStage.ENDED, "got a machine that did not boot"),
    "DEADLINE": (JobStage.FAILED, "missed its --deadline"),
    "OUT_OF_MEMORY": (JobStage.FAILED, "ran out of memory (see --mem)"),
    "FAILED": (JobStage.FAILED, "failed"),
    "COMPLETED": (JobStage.FAILED, "ended by itself"),
}
_RUNNING = ("RUNNING", "SIGNALING", "STOPPED", "RESIZING")
# The job has ended, but SLURM doesn't say how until its epilog is through.
_ENDING = ("COMPLETING", "STAGE_OUT")
_LIVE = (JobStage.QUEUED, JobStage.RUNNING)
# SLURM's words for a controller that is busy or restarting, and for a limit on queued jobs.
_PASSING = re.compile(
    r"timed out|Unable to contact|temporarily|standby mode|Zero Bytes|Transport endpoint"
    r"|Connection (refused|reset)|(Max|Grp)Submit",
    re.IGNORECASE,
)
# A job reads these, and a container that cleans its environment would hide them.
_JOB_VARIABLES = ("SLURM_JOB_ID", "SLURM_CPUS_ON_NODE", "SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU")

# A job's state, CPUs, time left and reason, as squeue prints them.
_Row = tuple[str, str, str, str]


class SlurmProvider:
    """A pool's jobs on SLURM.

    All its jobs bear one name that no others have, and squeue is asked only for that name.
    Whatever else is found under it is cancelled: an sbatch that timed out may yet have submitted.
    """

    def __init__(self, spec: folder.Spec, manager: Path) -> None:
        self._spec, self._manager = spec, manager
        self._jobs: dict[str, Job] = {}
        self._asked_at = -math.inf
        # When a job was last submitted, or gained or lost its launcher.
        self._changed_at = -math.inf
        # An sbatch or scancel has failed, so SLURM may hold jobs that `_jobs` lacks.
        self._may_have_strays = False
        self._script = manager / "job.sh"
        self._script.write_text(_job_script(spec, manager))

    def submit(self) -> str:
        if self._may_have_strays:
            self._ask_squeue(time.monotonic())
        log = f"{str(self._manager).replace('%', '%%')}/%j.log"
        own = ["--parsable", "--nodes=1", "--no-requeue", f"--job-name={self._spec.job_name}"]
        # Our flags come first, so that the job has our name whatever sbatch makes of the user's.
        flags = [*own, f"--output={log}", *self._spec.order.sbatch_flags]
        self._may_have_strays = True
        answer = _run("sbatch", *flags, str(self._script))
        # A site's own wrapper may print more.
        found = re.search(r"^([0-9]+)(;\S+)?$", answer, re.MULTILINE)
        if found is None:
            raise ProviderError(f"sbatch gave no job id, but: {plain(answer)}")
        self._jobs[found[1]] = Job(JobStage.QUEUED, "SLURM has yet to say why")
        self._may_have_strays, self._changed_at = False, time.monotonic()
        return found[1]

    def jobs(self, now: float, in_doubt: bool) -> dict[str, Job]:
        self._read_addresses(now)
        if now >= self._asked_at + self._poll_s(now, in_doubt):
            try:
                self._ask_squeue(now)
            finally:
                # Timed from the end, or an squeue that fails slowly would take up every turn.
                self._asked_at = time.monotonic()
        return dict(self._jobs)

    def _poll_s(self, now: float, in_doubt: bool) -> float:
        """Each squeue burdens the controller, so the interval grows while nothing happens."""
        pace, jobs = self._spec.pace, self._jobs.values()
        if in_doubt:
            return pace.busy_poll_s
        all_queued = all(job.stage is JobStage.QUEUED for job in jobs)
        longest_s = pace.queued_poll_s if all_queued else pace.calm_poll_s
        return min(longest_s, max(pace.busy_poll_s, (now - self._changed_at) / 4))

    def _read_addresses(self, now: float) -> None:
        names = set(folder.names_in(self._manager))
        for id, job in self._jobs.items():
            name = f"{id}.address"
            if name not in names:
                self._jobs[id] = replace(job, address=None)
            elif job.address is None and job.stage in _LIVE:
                address = folder.read(self._manager / name, Address)[0]
                self._jobs[id] = replace(job, stage=JobStage.RUNNING, address=address)
            if self._jobs[id].address != job.address:
                self._changed_at = now

    def _ask_squeue(self, now: float) -> None:
        rows = _listed_jobs(self._spec)
        for id, job in self._jobs.items():
            if id not in rows:
                self._jobs[id] = Job(JobStage.ENDED, "is no longer known to SLURM")
                continue
            state, cpus, left, reason = rows.pop(id)
            if state in _ENDINGS:
                stage, words = _ENDINGS[state]
                tail = self._tail(id) if stage is JobStage.FAILED else ""
                self._jobs[id] = Job(stage, words, last_lines=tail)
                if state == "SUSPENDED":  # The job is of no use, but must still be cancelled.
                    rows[id] = state, cpus, left, reason
            elif state in _ENDING:
                self._jobs[id] = Job(JobStage.ENDING)
            elif state in _RUNNING:
                ends_at = now + _seconds(left) if state == "RUNNING" else job.ends_at
                self._jobs[id] = Job(JobStage.RUNNING, "", int(cpus), ends_at, job.address)
            elif state != "REVOKED":
                words = f"SLURM's reason is {plain(reason)}"
                self._jobs[id] = Job(JobStage.QUEUED, words, int(cpus))
        self._may_have_strays = True
        _cancel(self._spec, _live_among(rows))
        self._may_have_strays = False

    def _tail(self, id: str) -> str:
        try:
            with (self._manager / f"{id}.log").open("rb") as log:
                return last_lines(log) or "  (nothing)"
        except FileNotFoundError:
            return (
                f"  (there is none. The nodes must share {self._manager.parents[1]} with this "
                "machine; $RPCLOADER_ANNOUNCE_ROOT names another folder)"
            )

    def release(self, ids: Collection[str]) -> None:
        live = [id for id in ids if self._jobs.pop(id).stage in _LIVE]
        try:
            _cancel(self._spec, live)
        except ProviderError:
            self._may_have_strays = True
            raise
        finally:
            for id in ids:
                for suffix in ("log", "clock", "address"):
                    (self._manager / f"{id}.{suffix}").unlink(missing_ok=True)

    def close(self) -> None:
        _cancel(self._spec, [id for id, job in self._jobs.items() if job.stage in _LIVE])
        self._jobs.clear()
        if self._may_have_strays:
            _cancel(self._spec, _live_among(_listed_jobs(self._spec)))


def _job_script(spec: folder.Spec, manager: Path) -> str:
    order = spec.order
    if order.python:
        # That Python can't use this one's packages, so it gets rpcloader's source alone.
        path = str(manager / "source")
        shutil.copytree(PACKAGE, f"{path}/rpcloader", ignore=shutil.ignore_patterns("__pycache__"))
    else:
        path = python_path()
    # The variables go through env, so that they hold under --export=NONE and in a container.
    start = shlex.join([*order.wrap, "/usr/bin/env", f"PYTHONPATH={path}"])
    variables = " ".join(f'{name}="${name}"' for name in _JOB_VARIABLES)
    python = order.python or sys.executable
    job = shlex.join([python, "-m", f"{__package__}.slurm_job", str(manager), spec.job_name])
    return f"#!/bin/sh\nexec {start} {variables} {job}\n"


def cancel_orphans(spec: folder.Spec) -> None:
    try:
        _cancel(spec, _live_among(_listed_jobs(spec)))
    except ProviderError as error:
        logger.warning(
            "the pool's jobs will have to end by themselves, unless you run "
            "`scancel --name=%s`: %s",
            spec.job_name,
            error,
        )


def _cluster_flags(spec: folder.Spec) -> list[str]:
    cluster = cluster_in(spec.order.sbatch_flags)
    return [f"--clusters={cluster}"] if cluster else []


def _listed_jobs(spec: folder.Spec) -> dict[str, _Row]:
    """Returns all jobs that SLURM still knows under the pool's name, by id."""
    flags = ["--all", "--noheader", "--states=all", "--format=%A|%T|%C|%L|%r"]
    flags += [f"--name={spec.job_name}", f"--user={os.getuid()}"]
    rows: dict[str, _Row] = {}
    for line in _run("squeue", *flags, *(_cluster_flags(spec) or ["--federation"])).splitlines():
        match line.split("|", 4):
            # In a federation, a job that a sibling cluster runs is also listed as REVOKED here.
            case [id, state, cpus, left, reason] if state != "REVOKED" or id not in rows:
                rows[id] = state, cpus, left, reason
    return rows


def _live_among(rows: dict[str, _Row]) -> list[str]:
    ended = {*_ENDINGS, *_ENDING} - {"SUSPENDED"}
    return [id for id, (state, *_) in rows.items() if state not in ended]


def _cancel(spec: folder.Spec, ids: list[str]) -> None:
    """Cancels by id alone, because with a filter scancel loads all of the cluster's jobs."""
    if ids:
        _run("scancel", "--quiet", *_cluster_flags(spec), *ids)


def _seconds(time_left: str) -> float:
    if time_left == "INVALID":  # The job is past its limit.
        return 0.0
    found = _TIME_LEFT.fullmatch(time_left)
    if found is None:
        return math.inf
    days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _run(*command: str) -> str:
    env = {n: v for n, v in os.environ.items() if n in _KEPT or not _DROPPED.fullmatch(n)}
    try:
        result = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=env,
            timeout=_COMMAND_TIMEOUT_S,
        )
    except OSError as error:
        raise ProviderError(
            f"can't run {command[0]}: {error.strerror}. A SlurmPool needs SLURM's commands on the "
            "trainer's PATH."
        ) from error
    except subprocess.TimeoutExpired as error:
        raise PassingError(f"{command[0]} gave no answer in {error.timeout:g} s") from error
    if result.returncode:
        said = (result.stderr or result.stdout).strip().splitlines()
        words = "".join(f"\n  {plain(line)}" for line in said)
        kind = PassingError if _PASSING.search(words) else ProviderError
        raise kind(f"{command[0]} failed:{words or f' exit code {result.returncode}'}")
    return result.stdout
