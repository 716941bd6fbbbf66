"""A process of one's own, on a node that has the wanted device."""

import os
import weakref

import torch

from rpcloader.compute import resident
from rpcloader.errors import NodeUnavailableError, RpcLoaderError
from rpcloader.node import environment
from rpcloader.trainer import calls, recipe
from rpcloader.trainer.deployment import Deployment
from rpcloader.trainer.inbox import Inbox, unpack
from rpcloader.trainer.job import Job
from rpcloader.trainer.pool import WorkerPool
from rpcloader.trainer.recipe import CodeForCalls
from rpcloader.trainer.transfers import Arrival
from rpcloader.trainer.work import Lane, Loss, Task
from rpcloader.wire import requests
from rpcloader.wire.codec import Mentions, Packed, pack_request


class Process:
    """It ends when this is closed or collected. One thread at a time may use it."""

    def __init__(self, pool: WorkerPool, device: torch.device) -> None:
        self._code = CodeForCalls(pool.connections.options)
        # Steps stay here until the process has confirmed them.
        self._unsent_steps: list[Packed] = []
        self._loss: Loss | None = None
        self._inboxes: list[Inbox] = []
        job = Job(self._code.cover(Mentions([], [])), "while starting a RemoteModule")
        self._deployment = Deployment(pool.connections, job)
        self.close = weakref.finalize(self, _close, self._deployment, self._inboxes)
        try:
            self._deployment.wait_until_started()
            self.node, self._lane = _place(self._deployment, device)
        except BaseException:
            self.close()
            raise

    def check(self) -> None:
        if not self.close.alive:
            raise RpcLoaderError("this RemoteModule has been closed; make a new one")
        if self._deployment.engine.pid != os.getpid():
            raise RpcLoaderError(
                "this RemoteModule belongs to the process that forked this one; make a new one here"
            )
        if loss := self._loss:
            raise NodeUnavailableError(
                f"this RemoteModule was lost with its process on {loss.node} ({loss.reason}). "
                "Make a new one, and load a checkpoint into it."
            )

    def pack(self, call: requests.Call) -> Packed:
        """Also sends any source that `call` may need and the process lacks."""
        draft = recipe.draft(call)
        if draft.handles:
            raise TypeError("a RemoteDataset can't be sent to a RemoteModule; send its samples")
        self._unsent_steps += self._code.cover(draft.mentions)
        while self._unsent_steps:
            what, step = "the upload of code", self._unsent_steps[0].parcel()
            task = self.send(pack_request(requests.Call(environment.enter_packed, (step,), {})))
            unpack(self.wait(task, what), what)
            del self._unsent_steps[0]
        return draft.packed

    def send(self, request: Packed) -> Task:
        inbox = self._deployment.inbox()
        self._inboxes.append(inbox)
        task = Task(inbox.flow, 0, request, self._lane)
        inbox.submit([task])
        return task

    def wait(self, task: Task, what: str) -> Arrival | Loss | Exception:
        """For the task sent last. If Ctrl-C breaks this off, the task runs to its end.

        Releasing it, as calls.exchange would, makes the node kill a process that stays busy.
        """
        try:
            self._deployment.wait(self._inboxes[-1], lambda: task.outcome is not None, lambda: what)
        except RpcLoaderError:
            self.check()
            raise
        outcome: Arrival | Loss | Exception = task.outcome
        if isinstance(outcome, Loss):
            self._loss = outcome
        # A lane keeps order, so any that were left running have ended too.
        _release(self._inboxes)
        return outcome


def _release(inboxes: list[Inbox]) -> None:
    while inboxes:
        inboxes.pop().close()


def _close(deployment: Deployment, inboxes: list[Inbox]) -> None:
    _release(inboxes)
    deployment.close()


def _place(deployment: Deployment, device: torch.device) -> tuple[str, Lane]:
    """Asks the nodes in the order named. Each tries the device in the process that would use it."""
    seats = {str(seat.node): seat for seat in deployment.job.crew.seats.copy()}
    question = pack_request(requests.Call(resident.device_problem, (device,), {}))
    what, reasons = f"the check for {device}", []
    for member in deployment.engine.membership.members.copy().values():
        if member.name not in seats:
            reasons.append(f"{member.name}: {deployment.job.states.get(member.name, member.state)}")
            continue
        lane = Lane(seat=seats[member.name])
        outcome = calls.exchange(deployment, question, what, lane)
        if isinstance(outcome, Loss):
            problem = f"its process was lost ({outcome.reason})"
        elif (problem := unpack(outcome, what)) is None:
            return member.name, lane
        deployment.close_lane(lane)
        reasons.append(f"{member.name}: {problem}")
    raise RpcLoaderError(
        f"no node has the device {str(device)!r}. Name one that does, or check the driver, torch's "
        "build and $CUDA_VISIBLE_DEVICES where the launcher runs. Nodes:\n  " + "\n  ".join(reasons)
    )
