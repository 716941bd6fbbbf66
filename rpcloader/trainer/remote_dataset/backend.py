"""Does a RemoteDataset's work. It is a class apart, so that its names don't hide the dataset's."""

import itertools
import pickle
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import cached_property, partial
from typing import Any

import torch

from rpcloader.errors import DatasetMismatchError, RpcLoaderError
from rpcloader.net.messages import Description
from rpcloader.net.pool_options import is_for_a_child_process
from rpcloader.payload import requests, steps
from rpcloader.payload.pickling import Payload, pack_request
from rpcloader.stored_names import PICKLE_VERSION, check_pickle_version, stable_name
from rpcloader.torch_compat.ranks import job_name, rank_and_world_size
from rpcloader.torch_compat.seeding import cpu_states, derive_seed, python_number, set_global_states
from rpcloader.trainer.client import building, calls
from rpcloader.trainer.client.building import BuildSteps
from rpcloader.trainer.client.connections import CloseGroup
from rpcloader.trainer.client.deployment import Deployment
from rpcloader.trainer.client.pool import WorkerPool
from rpcloader.trainer.client.result_queue import loss_error, unpack
from rpcloader.trainer.epochs.stream_cursor import StreamProgress
from rpcloader.trainer.remote_dataset import secret_free
from rpcloader.trainer.remote_dataset.edited_copies import EditedCopies
from rpcloader.trainer.remote_dataset.history import ChangeHistory
from rpcloader.trainer.scheduling.blame import MAX_CRASHES
from rpcloader.trainer.scheduling.deployment_spec import DatasetRecords, DeploymentSpec
from rpcloader.trainer.scheduling.records import DedicatedWorker, Loss
from rpcloader.trainer.step_storage import Step

_BUILDING = "while building the dataset"
_requests_made = itertools.count()


def request_seed() -> int:
    """Returns a new seed that follows torch's own, without drawing from the generator."""
    return derive_seed(torch.initial_seed(), rank_and_world_size()[0], next(_requests_made))


@stable_name
class DatasetBackend:
    """A handle's build steps, and their deployment in this process.

    A change is deployed first and adopted only if that works, so the handle always names a dataset
    that can be built.
    """

    def __init__(self, pool: WorkerPool, made_by: BuildSteps, description: Description) -> None:
        self.pool, self.build_steps, self.description = pool, made_by, description
        self.records = DatasetRecords()
        self.edited_copies = EditedCopies()
        self.closed = False
        # How often each seeded change has been made, by a text of its name and simple arguments.
        self.changes: Counter[str] = Counter()
        # The latest call of set_epoch: its key in `changes`, and its count there.
        self.epoch_call: tuple[str, int] | None = None
        # For each process that iterates over the dataset: its number of passes, and the last one.
        self.passes: dict[int, tuple[int, StreamProgress]] = {}
        self._deployment: Deployment | None = None
        self._opened = CloseGroup()
        self._futures: calls.Futures | None = None
        self._method_worker: DedicatedWorker | None = None
        self._methods: set[str] = set()
        self._change_history = ChangeHistory()

    def __reduce__(self) -> tuple[Any, ...]:
        self.check_open()
        self.edited_copies.check(thoroughly=True)
        state = {
            "changes": self.changes,
            "epoch_call": self.epoch_call,
            "_pickle_version": PICKLE_VERSION,
        }
        build_steps = vars(self).get("build_steps") or self._steps_without_settings
        if not is_for_a_child_process():
            build_steps = secret_free.without_settings(build_steps)
        return DatasetBackend, (self.pool, build_steps, self.description), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_pickle_version(state)
        self.changes, self.epoch_call = state["changes"], state.get("epoch_call")
        if self.build_steps.settings is None:
            self._steps_without_settings: BuildSteps = vars(self).pop("build_steps")

    @cached_property
    def build_steps(self) -> BuildSteps:
        """An unpickled handle adds its settings on first use, so that unpickling can't fail."""
        options = self.pool.connections.options
        return secret_free.with_own_settings(self._steps_without_settings, options)

    @classmethod
    def build(cls, pool: WorkerPool, construct: steps.Construct) -> "DatasetBackend":
        """Builds the dataset. Its constructor draws from this process's generators, as if here."""
        backend, options = cls(pool, BuildSteps(), Description()), pool.connections.options
        packed, states = building.pack_object(construct, is_step=True), cpu_states()
        prepared = building.prepared_for(BuildSteps(), packed, options)
        seeding = pack_request(steps.SeedConstructor(torch.initial_seed(), states)).snapshot()
        constructing = packed.snapshot(options)

        def deploy(shared_if_equal: list[str]) -> dict[str, Any]:
            """Ranks share the build only if the named generators have equal states on them."""
            compared = pack_request([states[name] for name in shared_if_equal])
            seeded = prepared.followed_by(seeding, same_on_all_ranks=compared)
            backend._adopt(seeded.followed_by(constructing), _BUILDING, None)
            pickled = backend.description.states_after_constructor
            return dict(pickle.loads(pickled)) if pickled else {}

        # Most constructors draw nothing, and then ranks with any seeds can share one build.
        drawn_from = deploy([])
        if drawn_from and job_name():
            drawn_from = deploy(sorted(drawn_from))  # The first build may have been another rank's.
        set_global_states(drawn_from)
        backend._change_history.note(backend.build_steps, None)
        return backend

    def twin(self) -> "DatasetBackend":
        self.check_open()
        self.edited_copies.check(thoroughly=True)
        twin = DatasetBackend(self.pool, self.build_steps, self.description)
        twin.changes, twin.epoch_call = self.changes.copy(), self.epoch_call
        if self._deployment and self._deployment.usable:
            twin.records = self.records
            twin.deployment()  # Later there may be no template left to fork it from.
        return twin

    def check_open(self) -> None:
        if self.closed:
            raise RpcLoaderError("this RemoteDataset has been closed; make a new one")

    def deployment(self) -> Deployment:
        self.check_open()
        deployment = self._deployment
        if deployment is None or not deployment.usable:
            if deployment:
                self.records = DatasetRecords()  # After a fork, these are new connections.
            payloads, length = self.build_steps.steps, self.description.length
            sharing = self.build_steps.sharing()
            spec = DeploymentSpec(
                payloads, _BUILDING, self.records, expected_length=length, sharing=sharing
            )
            deployment = Deployment(self.pool.connections, spec)
            self._opened.add(deployment)
            self._use(deployment)
        return deployment

    def _use(self, deployment: Deployment | None) -> None:
        self._deployment, self._futures, self._method_worker = deployment, None, None
        self._methods.clear()

    def change_with_seed(
        self, make_step: Callable[[int], object], name: str, arguments: Iterable[object] = ()
    ) -> None:
        """Makes a change that may draw random numbers.

        Its seed is new each time, yet the same for set_epoch(3) on every rank and in a resumed run.
        A change that fails is not counted, so its retry draws as the other ranks did.
        """
        simple = [a for a in map(python_number, arguments) if isinstance(a, int | float | str)]
        call = repr((name, simple))
        count = self.changes[call] + 1
        activity = "in ds.apply()" if name == "apply" else f"in the call of {name}()"
        self.change(make_step(derive_seed(call, count)), activity)
        self.changes[call] = count
        if name == "set_epoch" and simple:
            self.epoch_call = call, count

    def change(self, step: object, activity: str) -> None:
        """Applies the step on every node. If it raises, the dataset stays as it was."""
        connections, before = self.pool.connections, self.build_steps
        current = self.deployment()
        packed = building.pack_object(step, is_step=True)
        extended = building.extend(before, packed, connections.options)
        assigned = step.name if isinstance(step, steps.Assign) and not packed.handles else None
        changed = self._change_history.without_replaced(extended, assigned)
        self._adopt(changed, activity, (current.spec.number, extended.steps[len(before.steps) :]))
        self._change_history.note(changed, assigned if self.description.assigned_plainly else None)

    def _adopt(
        self, changed: BuildSteps, activity: str, shortcut: tuple[int, tuple[Step, ...]] | None
    ) -> None:
        spec = DeploymentSpec(
            changed.steps, activity, self.records, shortcut=shortcut, sharing=changed.sharing()
        )
        deployment = Deployment(self.pool.connections, spec)
        self._opened.add(deployment)
        try:
            deployment.wait_until_started()
            description = deployment.status.description
            deployment.check()  # Another thread's close() takes the description away.
        except BaseException:
            deployment.close()
            raise
        assert description
        self.build_steps, self.description = changed, description
        self._use(deployment)

    def _prepare(self, request: object) -> tuple[Deployment, Payload]:
        self.edited_copies.check(is_a_read=isinstance(request, requests.GetAttribute))
        deployment = self.deployment()
        deployment.wait_until_started()
        if deployment.status.order_warning and isinstance(
            request, requests.GetItem | requests.GetItems
        ):
            raise DatasetMismatchError(deployment.status.order_warning)
        return deployment, building.pack_object(request).snapshot(self.pool.connections.options)

    def call(self, request: object, what: str) -> Any:
        loads_samples = isinstance(request, requests.GetItem | requests.GetItems)
        return unpack(
            calls.exchange(*self._prepare(request), what, retry_errors=loads_samples), what
        )

    def submit(self, request: object, what: str) -> Future[Any]:
        deployment, payload = self._prepare(request)
        futures = self._futures = self._futures or calls.Futures(deployment, retry=True)
        return futures.submit(payload, what)

    def read(self, name: str) -> tuple[bool, Any]:
        """Returns whether the attribute is a method, and a copy of it if it is not."""
        if name in self._methods:
            return True, None
        is_method, value = self.call(requests.GetAttribute(name), f"the read of {name!r}")
        if is_method:
            self._methods.add(name)
        else:
            self.edited_copies.add(name, value)
        return is_method, value

    def call_method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        what = f"the call of {name}()"
        if name.startswith("set_"):
            make_step = partial(requests.CallMethod, name, args, kwargs)
            self.change_with_seed(make_step, name, [*args, *kwargs.values()])
            self.edited_copies.forget(name.removeprefix("set_"))
            self.edited_copies.forget_given([*args, *kwargs.values()])
            return None
        call = requests.CallMethod(name, args, kwargs, request_seed())
        deployment, payload = self._prepare(call)
        # The method runs in a process of its own. If it changes the dataset there, that process is
        # dropped, and the call is made again on every node's copy, with the same seed.
        worker = self._live_worker(deployment, name, what)
        try:
            result, changed, holder = unpack(
                calls.exchange(deployment, payload, what, worker), what
            )
            self._method_worker = None if changed else worker
        finally:
            if self._method_worker is not worker:
                deployment.close_dedicated(worker)
        if changed:
            self.change(call, f"in {what}")
        elif holder:
            self.edited_copies.add(holder, result)
        return result

    def _live_worker(self, deployment: Deployment, name: str, what: str) -> DedicatedWorker:
        """Returns a worker that has just answered a harmless request.

        A call that is lost can't be repeated, as it may have had effects. So a worker or node that
        has died since the last call must be found out first.
        """
        harmless = pack_request(requests.GetAttribute(name))
        for _ in range(MAX_CRASHES):
            worker, self._method_worker = self._method_worker or DedicatedWorker(), None
            outcome = None
            try:
                outcome = calls.exchange(deployment, harmless, what, worker)
            finally:
                if outcome is None or isinstance(outcome, Loss):
                    deployment.close_dedicated(worker)
            if not isinstance(outcome, Loss):
                return worker
        assert isinstance(outcome, Loss)
        raise loss_error(outcome, what)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._opened.close()
            self._use(None)
