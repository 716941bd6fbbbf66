"""The Provider for SLURM: one batch job for each node, through sbatch, squeue and scancel."""

import logging
import math
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from rpcloader.elastic import folder
from rpcloader.elastic.provider import Job, JobStage, ProviderError
from rpcloader.elastic.providers.launcher import last_lines
from rpcloader.net.addresses import Address
from rpcloader.system.python_path import python_path
from rpcloader.system.text import plain

logger = logging.getLogger(__name__)

_COMMAND_TIMEOUT_S = 120.0
# A trainer's own job leaves these behind, and they would shape the pool's jobs or hide them.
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
# Until a job is through COMPLETING, SLURM doesn't say how it has ended.
_RUNNING = ("RUNNING", "COMPLETING", "SIGNALING", "STAGE_OUT", "STOPPED", "RESIZING")


class SlurmProvider:
    """A pool's jobs on SLURM.

    All its jobs bear one name that no others have, and every command is limited to that name.

    Whatever else is found under it is cancelled: an sbatch that timed out may yet have submitted.
    """

    def __init__(self, spec: folder.Spec, manager: Path) -> None:
        self._spec, self._manager = spec, manager
        self._jobs: dict[str, Job] = {}
        self._asked_at = -math.inf
        # An sbatch or scancel has failed, so SLURM may hold jobs that `_jobs` lacks.
        self._may_have_strays = False
        self._script = manager / "job.sh"
        # Through env, so that it holds under --export=NONE too.
        path = f"PYTHONPATH={python_path()}"
        command = ["/usr/bin/env", path, sys.executable, "-m", f"{__package__}.slurm_job"]
        command += [str(manager), spec.job_name]
        self._script.write_text(f"#!/bin/sh\nexec {shlex.join(command)}\n")

    def submit(self) -> str:
        if self._may_have_strays:
            self._ask_squeue(time.monotonic())
        log = f"{str(self._manager).replace('%', '%%')}/%j.log"
        own = ["--parsable", "--nodes=1", "--no-requeue", f"--job-name={self._spec.job_name}"]
        # Ours first, so that the job has our name whatever sbatch makes of the user's.
        flags = [*own, f"--output={log}", *self._spec.order.sbatch_flags]
        self._may_have_strays = True
        answer = _run("sbatch", *flags, str(self._script))
        # A site's own wrapper may print more.
        found = re.search(r"^([0-9]+)(;\S+)?$", answer, re.MULTILINE)
        if found is None:
            raise ProviderError(f"sbatch gave no job id, but: {plain(answer)}")
        self._jobs[found[1]] = Job(JobStage.QUEUED, "SLURM has yet to say why")
        self._may_have_strays = False
        return found[1]

    def jobs(self, now: float, in_doubt: bool) -> dict[str, Job]:
        self._read_addresses()
        pace = self._spec.pace
        is_busy = in_doubt or not all(job.address and job.cpus for job in self._jobs.values())
        if now >= self._asked_at + (pace.busy_poll_s if is_busy else pace.calm_poll_s):
            try:
                self._ask_squeue(now)
            finally:  # Afterwards, or one that fails slowly would take up every turn.
                self._asked_at = time.monotonic()
        return dict(self._jobs)

    def _read_addresses(self) -> None:
        names = set(folder.names_in(self._manager))
        for id, job in self._jobs.items():
            name = f"{id}.address"
            if name not in names:
                self._jobs[id] = replace(job, address=None) if job.address else job
            elif job.address is None and job.stage in (JobStage.QUEUED, JobStage.RUNNING):
                address = folder.read(self._manager / name, Address)[0]
                self._jobs[id] = replace(job, stage=JobStage.RUNNING, address=address)

    def _ask_squeue(self, now: float) -> None:
        flags = ["--all", "--noheader", "--states=all", "--format=%A|%T|%C|%L|%r"]
        listing = _run("squeue", *flags, *_only(self._spec.job_name))
        rows = {row[0]: row for line in listing.splitlines() if len(row := line.split("|", 4)) == 5}
        for id, job in self._jobs.items():
            if id not in rows:
                self._jobs[id] = Job(JobStage.ENDED, "is no longer known to SLURM")
                continue
            _, state, cpus, left, reason = rows.pop(id)
            if state in _ENDINGS:
                stage, words = _ENDINGS[state]
                tail = self._tail(id) if stage is JobStage.FAILED else ""
                self._jobs[id] = Job(stage, words, last_lines=tail)
            elif state in _RUNNING:
                ends_at = now + _seconds(left) if state == "RUNNING" else job.ends_at
                self._jobs[id] = Job(JobStage.RUNNING, "", int(cpus), ends_at, job.address)
            else:
                words = f"SLURM's reason is {plain(reason)}"
                self._jobs[id] = Job(JobStage.QUEUED, words, int(cpus))
        if strays := [id for id, row in rows.items() if row[1] in ("PENDING", "RUNNING")]:
            _run("scancel", *_only(self._spec.job_name), *strays)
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
        stages = {id: self._jobs.pop(id) for id in ids}
        live = [id for id, job in stages.items() if job.stage is not JobStage.FAILED]
        try:
            if live:
                _run("scancel", "--quiet", *_only(self._spec.job_name), *live)
        except ProviderError:
            self._may_have_strays = True
            raise
        finally:
            for id in ids:
                for suffix in ("log", "clock", "address"):
                    (self._manager / f"{id}.{suffix}").unlink(missing_ok=True)

    def close(self) -> None:
        self._jobs.clear()
        cancel_all(self._spec.job_name)


def cancel_orphans(spec: folder.Spec) -> None:
    try:
        cancel_all(spec.job_name)
    except ProviderError as error:
        logger.warning(
            "the pool's jobs will have to end by themselves, unless you run "
            "`scancel --name=%s`: %s",
            spec.job_name,
            error,
        )


def cancel_all(job_name: str) -> None:
    _run("scancel", "--quiet", *_only(job_name))


def _only(job_name: str) -> list[str]:
    return [f"--name={job_name}", f"--user={os.getuid()}"]


def _seconds(time_left: str) -> float:
    if time_left == "INVALID":  # It is past its limit.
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
        raise ProviderError(f"{command[0]} gave no answer in {error.timeout:g} s") from error
    if result.returncode:
        said = (result.stderr or result.stdout).strip().splitlines()
        words = "".join(f"\n  {plain(line)}" for line in said)
        raise ProviderError(f"{command[0]} failed:{words or f' exit code {result.returncode}'}")
    return result.stdout
