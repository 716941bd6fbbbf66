"""The process that holds one RemoteModule, on a node that has the wanted device."""

import weakref

import torch

from rpcloader.compute.on_node import hosted_module
from rpcloader.errors import NodeUnavailableError, RpcLoaderError
from rpcloader.payload import requests
from rpcloader.payload.pickling import Payload, ReferencedCode, pack_request
from rpcloader.trainer.client import building, calls
from rpcloader.trainer.client.building import CodeForCalls
from rpcloader.trainer.client.deployment import Deployment
from rpcloader.trainer.client.pool import WorkerPool
from rpcloader.trainer.client.result_queue import Outcome, ResultQueue, unpack
from rpcloader.trainer.scheduling.deployment_spec import DeploymentSpec
from rpcloader.trainer.scheduling.records import DedicatedWorker, Loss
from rpcloader.trainer.step_storage import Step


class ModuleProcess:
    """A dedicated worker that ends when this object is closed or collected. Not thread-safe."""

    def __init__(self, pool: WorkerPool, device: torch.device) -> None:
        if pool.connections.workers and pool.connections.workers.inline:
            raise ValueError(
                'a RemoteModule needs a process of its own, so workers="inline" won\'t do. Use '
                '"local", or debug the module itself without RemoteModule.'
            )
        self._code = CodeForCalls(pool.connections.options)
        # Steps stay here until the process has confirmed them.
        self._unsent_steps: list[Step] = []
        self._loss: Loss | None = None
        self._result_queues: list[ResultQueue] = []
        spec = DeploymentSpec(
            self._code.cover(ReferencedCode([], [])), "while starting a RemoteModule"
        )
        self._deployment = Deployment(pool.connections, spec)
        self.close = weakref.finalize(self, _close, self._deployment, self._result_queues)
        try:
            self._deployment.wait_until_started()
            self.node, self._worker = _place(self._deployment, device)
        except BaseException:
            self.close()
            raise

    def check(self) -> None:
        if not self.close.alive:
            raise RpcLoaderError("this RemoteModule has been closed; make a new one")
        if self._deployment.is_inherited:
            raise RpcLoaderError(
                "this RemoteModule belongs to the process that forked this one; make a new one here"
            )
        if loss := self._loss:
            raise NodeUnavailableError(
                f"this RemoteModule was lost with its process on {loss.node} ({loss.reason}). "
                "Make a new one, and load a checkpoint into it."
            )

    def pack(self, call: requests.Call) -> Payload:
        """Pickles `call`, and first sends any source that it may need and the process lacks."""
        packed = building.pack_object(call)
        if packed.handles:
            raise TypeError("a RemoteDataset can't be sent to a RemoteModule; send its samples")
        self._unsent_steps += self._code.cover(packed.referenced)
        while self._unsent_steps:
            what, step = "the upload of code", self._unsent_steps[0].load().inline()
            request = pack_request(requests.Call(hosted_module.add_code, (step,), {}))
            unpack(self.exchange(request, what), what)
            del self._unsent_steps[0]
        return packed.payload

    def exchange(self, request: Payload, what: str) -> Outcome:
        """Waits for the outcome. If Ctrl-C breaks this off, the task runs to its end.

        calls.exchange would release the task instead, and the node would then kill the process.
        """
        results = self._deployment.result_queue()
        self._result_queues.append(results)
        try:
            work = [(request, self._worker)]
            outcome = next(calls.outcomes_of(self._deployment, results, work, lambda _: what))
            self.check()  # Another thread's close() takes the outcome away.
        except RpcLoaderError:
            if not self.close.alive:
                results.close()  # close() may have run before this queue was listed.
            self.check()
            raise
        if isinstance(outcome, Loss):
            self._loss = outcome
        # A dedicated worker keeps order, so tasks that Ctrl-C left running have ended too.
        _release(self._result_queues)
        return outcome


def _release(result_queues: list[ResultQueue]) -> None:
    for results in list(result_queues):  # Another thread may be doing the same.
        results.close()
    result_queues.clear()


def _close(deployment: Deployment, result_queues: list[ResultQueue]) -> None:
    _release(result_queues)
    deployment.close()


def _place(deployment: Deployment, device: torch.device) -> tuple[str, DedicatedWorker]:
    """Finds the first node whose new process can use the device, and keeps that process."""
    question = pack_request(requests.Call(hosted_module.device_problem, (device,), {}))
    what, reasons, replicas = f"the check for {device}", [], deployment.status.replicas
    serving = deployment.serving_nodes
    for node in deployment.nodes:
        if node.name not in serving:
            reasons.append(f"{node.name}: {replicas.get(node.name, node.state)}")
            continue
        worker = DedicatedWorker(node.name)
        outcome = calls.exchange(deployment, question, what, worker)
        if isinstance(outcome, Loss):
            problem = f"its process was lost ({outcome.reason})"
        elif (problem := unpack(outcome, what)) is None:
            return node.name, worker
        deployment.close_dedicated(worker)
        reasons.append(f"{node.name}: {problem}")
    raise RpcLoaderError(
        f"no node has the device {str(device)!r}. Name one that does, or check the driver, torch's "
        "build and $CUDA_VISIBLE_DEVICES where the launcher runs. Nodes:\n  " + "\n  ".join(reasons)
    )
