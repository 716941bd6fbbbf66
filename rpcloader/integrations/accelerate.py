"""Accelerate, and through it the transformers Trainer.

Both of its functions that take a loader build a plain DataLoader from that loader's attributes. We
let them, so that the sharding is theirs, and then put a RemoteDataLoader in its place.
"""

import contextlib
from collections.abc import Callable, Iterator
from inspect import BoundArguments
from types import ModuleType
from typing import Any

from torch.utils.data import DataLoader

from rpcloader.integrations import rebuild
from rpcloader.integrations.find_handle import holds_handle
from rpcloader.integrations.patch_function import intercept, warn_unsupported
from rpcloader.trainer.remote_loader.loader import RemoteDataLoader, core_of

_latest = rebuild.LatestLoaders()


def install(module: ModuleType) -> None:
    intercept(getattr(module, "data_loader", module), "prepare_data_loader", "dataloader", _prepare)
    intercept(module, "skip_first_batches", "dataloader", _skip)


def _prepare(prepare: Callable[..., Any], call: BoundArguments) -> Any:
    source = _source(call)
    if source is None or not (isinstance(source, RemoteDataLoader) or holds_handle(source.dataset)):
        return prepare(*call.args, **call.kwargs)
    stateful = bool(call.arguments.get("use_stateful_dataloader"))
    if stateful:
        # Its own stateful loader would start loading here at once.
        call.arguments["use_stateful_dataloader"] = False

    def replace(plain: DataLoader[Any], adapter: Any) -> RemoteDataLoader[Any]:
        if stateful:
            _check_state_is_exact(adapter)
            adapter.use_stateful_dataloader = True
            adapter.adjust_state_dict_for_prefetch = _leave_state_alone
        remote = _stand_in(plain, adapter, source)
        if isinstance(source, RemoteDataLoader):
            core_of(remote).continue_from(core_of(source))
        if stateful:
            adapter.dl_state_dict = remote.state_dict()
        return remote

    return _rebuilt(prepare, call, source, replace)


def _skip(skip: Callable[..., Any], call: BoundArguments) -> Any:
    source = _source(call)
    if not isinstance(source, RemoteDataLoader):
        return skip(*call.args, **call.kwargs)
    return _rebuilt(skip, call, source, lambda plain, adapter: _stand_in(plain, adapter, source))


def _source(call: BoundArguments) -> DataLoader[Any] | None:
    try:
        return rebuild.innermost(call.arguments["dataloader"])
    except rebuild.UnexpectedLoaderError:
        return None  # Not one of ours, then.


def _rebuilt(
    build: Callable[..., Any],
    call: BoundArguments,
    source: DataLoader[Any],
    replace: Callable[[DataLoader[Any], Any], RemoteDataLoader[Any]],
) -> Any:
    with _legal_for_torch(source):
        built = build(*call.args, **call.kwargs)
    try:
        return rebuild.replace_within(built, replace)
    except rebuild.UnexpectedLoaderError as error:
        warn_unsupported(f"accelerate's {build.__name__} gave an unknown loader ({error})")
        return built


@contextlib.contextmanager
def _legal_for_torch(source: DataLoader[Any]) -> Iterator[None]:
    """torch refuses some options without workers, and warns of more than this machine has CPUs."""
    num_workers, source.num_workers = source.num_workers, 1
    try:
        yield
    finally:
        source.num_workers = num_workers


def _stand_in(
    plain: DataLoader[Any], adapter: object, source: DataLoader[Any]
) -> RemoteDataLoader[Any]:
    if isinstance(source, RemoteDataLoader):
        remote = rebuild.remote_copy(plain, adapter, rebuild.own_options(source))
        core_of(remote).share_workers_of(core_of(source))
    else:
        options = {"num_workers": source.num_workers, "prefetch_factor": source.prefetch_factor}
        remote = rebuild.remote_copy(plain, adapter, options)
        _latest.add(source.dataset, core_of(remote))
    return remote


def _check_state_is_exact(adapter: Any) -> None:
    # Only the loader that dispatches has a `state`. It saves after reading for all but one rank.
    state = vars(adapter).get("state")
    if state and state.num_processes > 1:
        raise ValueError(
            "use_stateful_dataloader=True would lose batches on resume when one process dispatches "
            "them to the others, as Accelerate has it do for iterable datasets. Turn it off, and "
            "resume with skip_first_batches."
        )


def _leave_state_alone() -> None:
    """Up to version 1.12, Accelerate would edit keys that only torchdata's states have."""
