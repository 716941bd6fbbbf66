"""Keeps a loader remote under Accelerate, and so under the transformers Trainer.

Accelerate's two functions that take a loader build a plain DataLoader from its attributes. We let
them, so that the sharding is Accelerate's own, and then put a RemoteDataLoader in that one's place.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from inspect import BoundArguments
from types import ModuleType
from typing import Any

import torch
from torch.utils.data import DataLoader

from rpcloader.integrations import rebuild
from rpcloader.integrations.find_handle import holds_handle
from rpcloader.integrations.patch_function import intercept, warn_unsupported
from rpcloader.integrations.serving import ServedIterator
from rpcloader.trainer.epochs import checkpoint_format, sampling
from rpcloader.trainer.remote_loader.loader import RemoteDataLoader, core_of

_latest = rebuild.LatestLoaders()


def install(module: ModuleType) -> None:
    sampling.share_readers.append(_share_of)
    intercept(getattr(module, "data_loader", module), "prepare_data_loader", "dataloader", _prepare)
    intercept(module, "skip_first_batches", "dataloader", _skip)
    if adapter := getattr(getattr(module, "data_loader", None), "DataLoaderAdapter", None):
        save = adapter.state_dict
        adapter.state_dict = functools.wraps(save)(lambda self: _with_present_generator(save(self)))


def _with_present_generator(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Accelerate takes a loader's state a step early, before the model's draws for that step.

    Loading our state sets torch's generator, so a resumed run would make those draws again.
    """
    if not checkpoint.keys() >= {"version", "any_rank"}:
        return checkpoint  # torchdata's workers made this one.
    state = checkpoint_format.unpack(checkpoint)
    # A state from before the first batch must keep the generator that shuffles the first epoch.
    if state["epoch"] or checkpoint_format.is_mid_epoch(state):
        state["generators"] = state["generators"] | {"torch": torch.get_rng_state()}
    return checkpoint | checkpoint_format.pack(state)


def _share_of(sampler: object) -> sampling.Share | None:
    """A BatchSamplerShard gives each rank a whole batch in turn, or a slice of each batch."""
    number = functools.partial(sampling.whole_number, sampler)
    ranks, size = number("num_processes"), number("batch_size")
    if not (ranks and size):
        return None
    run = size // ranks if number("split_batches") else size
    return sampling.Share(number("process_index") or 0, ranks, run)


def _prepare(prepare: Callable[..., Any], call: BoundArguments) -> Any:
    source = _source(call)
    if source is None or not (isinstance(source, RemoteDataLoader) or holds_handle(source.dataset)):
        return _without_stale_epoch(prepare(*call.args, **call.kwargs), call)
    stateful = bool(call.arguments.get("use_stateful_dataloader"))
    if stateful:
        # Accelerate would build a StatefulDataLoader, which starts loading on this machine at once.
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


def _without_stale_epoch(adapter: Any, call: BoundArguments) -> Any:
    """Accelerate starts a stateful loader's first epoch, and then swaps in its seedable sampler.

    No checkpoint from that epoch could be resumed, so a served loader starts it again.
    """
    base: Any = getattr(adapter, "__dict__", {}).get("base_dataloader")
    is_served = isinstance(getattr(base, "_iterator", None), ServedIterator)
    if is_served and call.arguments.get("use_seedable_sampler"):
        base.load_state_dict({})
        adapter.dl_state_dict = base.state_dict()
    return adapter


def _skip(skip: Callable[..., Any], call: BoundArguments) -> Any:
    source = _source(call)
    if not isinstance(source, RemoteDataLoader):
        return skip(*call.args, **call.kwargs)
    return _rebuilt(skip, call, source, lambda plain, adapter: _stand_in(plain, adapter, source))


def _source(call: BoundArguments) -> DataLoader[Any] | None:
    try:
        return rebuild.innermost(call.arguments["dataloader"])
    except rebuild.UnexpectedLoaderError:
        return None  # Accelerate also takes iterables that are not DataLoaders.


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
    """Sets one worker, as torch refuses some options with none and warns about too many."""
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
    # Only the dispatching loader has a `state`. It takes the checkpoint when it has already read
    # the next step's batches for all ranks but one.
    state = vars(adapter).get("state")
    if state and state.num_processes > 1:
        raise ValueError(
            "use_stateful_dataloader=True would lose batches on resume when one process dispatches "
            "them to the others, as Accelerate has it do for iterable datasets. Turn it off, and "
            "resume with skip_first_batches."
        )


def _leave_state_alone() -> None:
    """Replaces a method that, up to Accelerate 1.12, edits keys that only torchdata saves."""
