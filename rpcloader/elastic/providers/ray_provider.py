"""The Provider for Ray: one actor for each node, which holds its CPUs and runs a launcher.

The manager owns the actors, so Ray ends them when it dies. The trainer itself never talks to Ray.
"""

import contextlib
import itertools
import json
import logging
import signal
import tempfile
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rpcloader.elastic import folder
from rpcloader.elastic.provider import Job, JobStage, ProviderError
from rpcloader.net.addresses import Address
from rpcloader.system.launcher_process import LauncherProcess
from rpcloader.system.text import last_lines, plain, quoted_end

# A launcher gets this long to hand its work back, before its actor is killed.
_DRAIN_S = 6.0


class DataNode:
    """The actor. `wait` runs on one of its two threads for as long as the launcher does."""

    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._launcher: LauncherProcess | None = None

    def start(self, key: bytes, flags: list[str]) -> Address | None:
        host = ray.util.get_node_ip_address()
        # The key is passed in, since Ray's machines may share no folder.
        self._launcher = LauncherProcess([f"--host={host}", *flags], self._log, key=key)
        listening = self._launcher.wait_until_listening()
        return None if listening is None else Address(listening.host or host, listening.port)

    def wait(self) -> tuple[int, str]:
        assert self._launcher
        return self._launcher.process.wait(), last_lines(self._log)

    def stop(self) -> None:
        if self._launcher:
            self._launcher.stop(signal.SIGTERM, wait_s=None)


class Claim:
    """An actor that only holds a pool's name."""


@dataclass
class _Actor:
    handle: Any
    job: Job
    # The pending result of the actor's `start`, and later of its `wait`.
    answer: Any


class RayProvider:
    """A pool's jobs on Ray. A released job may hand its work back, and is then killed."""

    def __init__(self, spec: folder.Spec, manager: Path) -> None:
        self._spec = spec
        self._actors: dict[str, _Actor] = {}
        self._numbers = itertools.count(1)
        # Released actors, their answers to `stop`, and when they were first seen to be draining.
        self._draining: list[tuple[Any, Any, float]] = []
        self._now = 0.0
        try:
            ray.init(
                spec.ray_address,
                namespace="rpcloader",
                log_to_driver=False,
                logging_level=logging.ERROR,
            )
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise ProviderError(
                f"can't join a Ray cluster: {plain(error)} A RayPool needs a running one, on this "
                "machine or at $RAY_ADDRESS."
            ) from error
        name = f"{manager.parent.name}-{manager.name}"
        # On any other machine, the claim would keep Ray's autoscaler from removing that one.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        try:
            claim = ray.remote(Claim).options(name=name, num_cpus=0, scheduling_strategy=here)
            self._claim = claim.remote()
        except ValueError as error:
            raise ProviderError(
                "another rank runs this pool already, from a folder that this one can't see. Point "
                "$RPCLOADER_ANNOUNCE_ROOT at a folder that the trainer's machines share."
            ) from error
        self._node: Any = ray.remote(DataNode).options(
            num_cpus=spec.order.cpus,
            max_restarts=0,
            max_concurrency=2,
            # The manager is a Ray job of its own, which inherits nothing from the trainer's.
            runtime_env=json.loads(spec.ray_environment),
        )

    def submit(self) -> str:
        cpus, id = self._spec.order.cpus, str(next(self._numbers))
        handle = self._node.remote()
        # Ray counts CPUs, but binds nothing to them.
        flags = [f"--workers={cpus}", *self._spec.launcher_flags]
        answer = handle.start.remote(Path(self._spec.key_file).read_bytes(), flags)
        job = Job(
            JobStage.QUEUED, f"Ray has no machine with {cpus} free CPUs; see `ray status`", cpus
        )
        self._actors[id] = _Actor(handle, job, answer)
        return id

    def jobs(self, now: float, in_doubt: bool) -> dict[str, Job]:
        self._now = now
        live = (JobStage.QUEUED, JobStage.RUNNING)
        waiting = {a.answer: a for a in self._actors.values() if a.job.stage in live}
        for answer in _finished(list(waiting)):
            self._advance(waiting[answer])
        drained = set(_finished([answer for _, answer, _ in self._draining]))
        for entry in list(self._draining):
            if entry[1] in drained or now > entry[2] + _DRAIN_S:
                self._draining.remove(entry)
                ray.kill(entry[0])
        return {id: actor.job for id, actor in self._actors.items()}

    def _advance(self, actor: _Actor) -> None:
        is_starting = actor.job.stage is JobStage.QUEUED
        try:
            answer = ray.get(actor.answer)
        except RayError as error:
            if is_starting or isinstance(error, RayTaskError):
                actor.job = Job(JobStage.FAILED, "failed", last_lines=quoted_end(str(error)))
            else:
                last_line = plain(str(error).strip().splitlines()[-1])
                actor.job = Job(JobStage.ENDED, f"was lost, and Ray says: {last_line}")
            return
        if is_starting:
            actor.job = replace(actor.job, stage=JobStage.RUNNING, reason="", address=answer)
            actor.answer = actor.handle.wait.remote()
        else:
            code, tail = answer
            actor.job = Job(JobStage.FAILED, f"ended with exit code {code}", last_lines=tail)

    def release(self, ids: Collection[str]) -> None:
        for actor in [self._actors.pop(id) for id in ids]:
            if actor.job.stage is JobStage.RUNNING:
                self._draining.append((actor.handle, actor.handle.stop.remote(), self._now))
            else:
                ray.kill(actor.handle)

    def close(self) -> None:
        self.release(list(self._actors))
        with contextlib.suppress(RayError):  # The actors are killed either way.
            answers = [answer for _, answer, _ in self._draining]
            ray.wait(answers, num_returns=len(answers), timeout=_DRAIN_S)
        for handle in (self._claim, *(handle for handle, _, _ in self._draining)):
            ray.kill(handle)
        ray.shutdown()


def _finished(answers: list[Any]) -> list[Any]:
    return ray.wait(answers, num_returns=len(answers), timeout=0)[0] if answers else []
