"""Keeps a loader remote under Accelerate, and so under the transformers Trainer.

Accelerate's two functions that take a loader build a plain DataLoader from its attributes. We let
them, so that the sharding is Accelerate's own, and then put a RemoteDataLoader in that one's place.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from inspect import BoundArguments
from types import ModuleType
from typing import Any

import torch
from torch.utils.data import DataLoader, RandomSampler

from rpcloader.integrations import rebuild
from rpcloader.integrations.find_handle import holds_handle
from rpcloader.integrations.patch_function import intercept, warn_unsupported
from rpcloader.integrations.torchdata import StatefulIterator
from rpcloader.trainer.epochs import checkpoint_format, sampling
from rpcloader.trainer.epochs.iterable_epoch import IdleWorkers
from rpcloader.trainer.remote_loader.loader import RemoteDataLoader, core_of

_latest = rebuild.LatestLoaders()


def install(module: ModuleType) -> None:
    sampling.share_readers.append(_share_of)
    sampling.generator_owner_rules.append(_without_seedable)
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


def _without_seedable(samplers: list[Any]) -> list[Any]:
    """The seedable sampler makes its generator on first use, and seeds it anew for each epoch."""
    return [each for each in samplers if not _is_seedable(each)]


def _is_seedable(sampler: object) -> bool:
    return type(sampler).__name__ == "SeedableRandomSampler"


def _prepare(prepare: Callable[..., Any], call: BoundArguments) -> Any:
    source = _source(call)
    if source is None or not (isinstance(source, RemoteDataLoader) or holds_handle(source.dataset)):
        given = [] if source is None else sampling.samplers_of(source).all
        return _note_swapped_sampler(prepare(*call.args, **call.kwargs), given)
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


def _note_swapped_sampler(adapter: Any, given: list[Any]) -> Any:
    """Accelerate starts a stateful loader's first epoch, and then swaps in its seedable sampler.

    That epoch keeps the order of the sampler in `given`, so its checkpoints need that one too.
    """
    base: Any = getattr(adapter, "__dict__", {}).get("base_dataloader")
    iterator = getattr(base, "_iterator", None)
    shuffle = next((each for each in given if isinstance(each, RandomSampler)), None)
    if not isinstance(iterator, StatefulIterator) or shuffle is None or _is_seedable(shuffle):
        return adapter
    samplers = sampling.samplers_of(base)
    if any(map(_is_seedable, samplers.all)):
        if base.num_workers or type(samplers.outermost).__module__.startswith("torchdata."):
            iterator.note_first_sampler(_before_swap(samplers.outermost, shuffle))
        else:
            # Without workers, torchdata has drawn nothing yet, and so uses the new sampler.
            base.load_state_dict({})
        adapter.dl_state_dict = base.state_dict()
    return adapter


def _before_swap(sampler: Any, shuffle: RandomSampler) -> Any:
    """Returns a copy of nested samplers, with `shuffle` in the place of the seedable one."""
    if _is_seedable(sampler):
        return shuffle
    earlier = copy.copy(sampler)
    for name in {"batch_sampler", "sampler"} & vars(earlier).keys():
        setattr(earlier, name, _before_swap(getattr(earlier, name), shuffle))
    return earlier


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
        if source.persistent_workers:  # Those have the source's seeds, and are in its epoch.
            core_of(remote).progress.idle_workers = IdleWorkers()
    else:
        options = {"num_workers": source.num_workers, "prefetch_factor": source.prefetch_factor}
        remote = rebuild.remote_copy(plain, adapter, options)
        _latest.add(source, core_of(remote))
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
