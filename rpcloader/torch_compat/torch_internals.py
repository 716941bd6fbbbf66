"""The loader's uses of private torch names. Its tests notice when torch moves one."""

import contextlib
import functools
import importlib
import multiprocessing
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterDataPipe,
    MapDataPipe,
    graph_settings,
)

Sample = TypeVar("Sample", covariant=True)

_worker: Any = importlib.import_module("torch.utils.data._utils.worker")
_collate: Any = importlib.import_module("torch.utils.data._utils.collate")
_pinning: Any = importlib.import_module("torch.utils.data._utils.pin_memory")
_loader: Any = importlib.import_module("torch.utils.data.dataloader")
_gpu_seeds: Any = torch.cuda._lazy_seed_tracker


_datapipe: Any = importlib.import_module("torch.utils.data.datapipes.datapipe")

# DataLoader puts a DataPipe in one of these wrappers, which pickles it with the standard pickle.
DATAPIPE_WRAPPERS = (
    _datapipe._IterDataPipeSerializationWrapper,
    _datapipe._MapDataPipeSerializationWrapper,
)


def reduce_datapipe_wrapper(wrapper: Any) -> tuple[Any, ...]:
    """Leaves the DataPipe to our pickler, which can send the functions of a script."""
    return type(wrapper), (wrapper._datapipe,)


def list_process_group(group: "dist.ProcessGroup") -> None:
    """Registers the group, without which torch's logging of a failed collective fails too."""
    world: Any = dist.distributed_c10d._world
    world.pg_map[group], world.pg_names[group] = (dist.Backend.UNDEFINED, None), "rpcloader"


def is_in_this_backward(leaf: torch.Tensor) -> bool:
    """Whether the backward pass that is running will give `leaf` a gradient."""
    accumulator = torch.autograd.graph.get_gradient_edge(leaf).node
    return bool(torch._C._will_engine_execute_node(accumulator))


def ranks_of_running_ddp() -> int:
    """Returns the world size of the DistributedDataParallel whose forward is running, or 0."""
    ddp: Any = torch.nn.parallel.DistributedDataParallel._active_ddp_module
    return int(ddp.process_group.size()) if ddp else 0


def set_worker_info(worker_id: int, count: int, seed: int, dataset: object) -> None:
    _worker._worker_info = _worker.WorkerInfo(
        id=worker_id, num_workers=count, seed=seed, dataset=dataset
    )


def name_process_as_worker(worker_id: int) -> None:
    """Renames the process, since libraries like transformers take "MainProcess" for no worker."""
    multiprocessing.current_process().name = f"Process-{worker_id + 1}"


@contextlib.contextmanager
def as_a_worker(info: object) -> Iterator[None]:
    """Lets this process act as the worker that `info` describes, until the block ends."""
    own_info, _worker._worker_info = _worker._worker_info, info
    process = multiprocessing.current_process()
    own_name = process.name
    if info is not None:
        name_process_as_worker(_worker._worker_info.id)
    collations = _collate.default_collate_fn_map
    own_collation = collations.get(torch.Tensor)
    replace_tensor_collation(lambda batch, **_: stock_tensor_collation(batch))
    try:
        yield
    finally:
        _worker._worker_info, process.name = own_info, own_name
        if own_collation:
            collations[torch.Tensor] = own_collation


def default_store() -> Any:
    """Returns the process group's key-value store, or None if it has none."""
    groups = dist.distributed_c10d._world.pg_map
    return groups[dist.group.WORLD][1] if dist.group.WORLD in groups else None


def collectives_so_far() -> int:
    """Counts this rank's collectives in the default group. Returns 0 if that isn't possible."""
    group: Any = dist.group.WORLD if dist.is_available() else None
    try:
        return int(group._get_sequence_number_for_group()) if group else 0
    except RuntimeError:
        return 0


is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled


def numpy_worker_seed(base_seed: int, worker_id: int) -> list[int]:
    return list(_worker._generate_state(base_seed, worker_id))


def is_forked_from_cuda() -> bool:
    """Whether a parent had set up CUDA, so that this process can't use it."""
    return bool(torch.cuda._is_in_bad_fork())


def queue_gpu_seeding(seed_gpus: Callable[[], None]) -> None:
    """Has torch call this once CUDA is set up. manual_seed_all would also format the stack."""
    _gpu_seeds.queue_seed_all(seed_gpus, [])


def queued_gpu_seeds() -> dict[str, Any]:
    return dict(vars(_gpu_seeds))


def restore_queued_gpu_seeds(queued: dict[str, Any]) -> None:
    """Restores the queued seeds, and applies them anew if CUDA has been set up meanwhile."""
    vars(_gpu_seeds).update(queued)
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.seed_all()
        for seed_gpus, _ in filter(None, _gpu_seeds.get_calls()):
            seed_gpus()


def replace_tensor_collation(stack: Callable[..., torch.Tensor]) -> None:
    """Replaces torch's collation, which in a worker takes a /dev/shm file for every tensor."""
    if _collate.default_collate_fn_map.get(torch.Tensor) is _collate.collate_tensor_fn:
        _collate.default_collate_fn_map[torch.Tensor] = stack


def collates_as_usual() -> bool:
    """Whether `default_collate` has no function of the user's for tensors, text or containers."""
    return all(
        str(getattr(collate, "__module__", "")).startswith(("torch.", "rpcloader."))
        or not (
            isinstance(kind, tuple)
            or issubclass(kind, torch.Tensor)
            or any(issubclass(usual, kind) for usual in (torch.Tensor, str, tuple, list, dict))
        )
        for kind, collate in _collate.default_collate_fn_map.items()
    )


def has_forward_hooks(transform: object) -> bool:
    """Whether calling the transform would show its input or its output to a hook."""
    modules = torch.nn.modules.module
    return isinstance(transform, torch.nn.Module) and bool(
        transform._forward_hooks
        or transform._forward_pre_hooks
        or modules._global_forward_hooks
        or modules._global_forward_pre_hooks
    )


def reported_stream_length(loader: Any) -> int | None:
    """Returns an iterable dataset's length from when `len(loader)` last asked, if it has."""
    length: int | None = loader._IterableDataset_len_called
    return length


def stock_tensor_collation(batch: Any) -> torch.Tensor:
    """Collates tensors as torch does outside a worker, with the same error messages."""
    info, _worker._worker_info = _worker._worker_info, None
    try:
        stacked: torch.Tensor = _collate.collate_tensor_fn(batch)
    finally:
        _worker._worker_info = info
    return stacked


def pin(batch: Any) -> Any:
    """Pins a batch as torch does, which skips pinned tensors and calls objects' `pin_memory()`."""
    return _pinning.pin_memory(batch)


def coo_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Returns the indices and values, which public accessors refuse for an uncoalesced tensor."""
    return [tensor._indices(), tensor._values()]


def layer_records(state_dict: object) -> dict[str, Any] | None:
    """Returns each layer's version and the like by its name, or None for an ordinary dict."""
    return getattr(state_dict, "_metadata", None)


def set_layer_records(state_dict: Any, records: dict[str, Any]) -> None:
    state_dict._metadata = records


def running_sampler(iterator: object) -> tuple[object, object] | None:
    """If one of torch's samplers runs this iterator, returns it and its inner iterator."""
    frame = iterator.gi_frame if isinstance(iterator, types.GeneratorType) else None
    if frame is None or frame.f_globals.get("__name__") != BatchSampler.__module__:
        return None
    return frame.f_locals["self"], frame.f_locals.get("sampler_iter")


def is_datapipe(dataset: object) -> bool:
    return isinstance(dataset, IterDataPipe)


def draw_datapipe_seed(generator: torch.Generator | None) -> int:
    """Draws the seed that all ranks and workers shuffle a DataPipe with."""
    group = (
        dist.new_group(backend="gloo") if dist.is_available() and dist.is_initialized() else None
    )
    return int(_loader._share_dist_seed(generator, group))


def seed_datapipe(dataset: Any, seed: int) -> None:
    if is_datapipe(dataset):
        graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(seed))


def shard_datapipe(dataset: Any, shards: int, shard: int) -> None:
    if isinstance(dataset, IterDataPipe | MapDataPipe):
        graph_settings.apply_sharding(dataset, shards, shard)


class LoaderSeam(DataLoader[Sample]):
    """Starts every epoch through `_get_iterator`, which libraries' loaders call and override."""

    def _new_iterator(self) -> Any:
        raise NotImplementedError

    def _get_iterator(self) -> Any:
        return self._new_iterator()

    def __iter__(self) -> Any:
        return self._get_iterator()


class IteratorSeam:
    """What torch and libraries expect of an iterator that has workers."""

    _workers = ()
    close: Any

    def _shutdown_workers(self) -> None:
        self.close()


class PersistentIteratorSeam(IteratorSeam):
    """With persistent_workers, torch keeps one iterator and resets it for each epoch."""

    def restart(self, loader: DataLoader[Any]) -> None:
        raise NotImplementedError

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        self.restart(loader)


torch_iterator: Callable[[DataLoader[Any]], Iterator[Any]] = DataLoader._get_iterator


def replace_iterator_source(source: Callable[[DataLoader[Any]], Iterator[Any]]) -> None:
    """Has all DataLoaders get their iterators from `source`. Pass `torch_iterator` to undo that."""
    _loader.DataLoader._get_iterator = source


def new_iterator(loader: DataLoader[Any]) -> Iterator[Any]:
    """Makes the loader's iterator, with whatever the loader's class adds to it."""
    return loader._get_iterator()


def reset_iterator(iterator: Any, loader: DataLoader[Any]) -> None:
    """Starts the next epoch of torch's own persistent workers."""
    iterator._reset(loader)


def is_torch_iterator(value: object) -> bool:
    return issubclass(type(value), _loader._BaseDataLoaderIter)


def watch_torch_iterators(listener: Callable[[DataLoader[Any]], None]) -> None:
    """Calls `listener` for each epoch that torch's own workers are about to load."""
    original = _loader._BaseDataLoaderIter.__init__

    @functools.wraps(original)
    def start(iterator: object, loader: DataLoader[Any]) -> None:
        listener(loader)
        original(iterator, loader)

    _loader._BaseDataLoaderIter.__init__ = start


def copy_loader_fields(source: DataLoader[Any], target: DataLoader[Any]) -> None:
    """Copies the fields directly, since the constructor would make new samplers or refuse these."""
    fields = {name: getattr(source, name) for name in _LOADER_FIELDS}
    indices, is_batched = source._index_sampler, source._auto_collation
    fields |= (
        {"batch_sampler": indices} if is_batched else {"batch_sampler": None, "sampler": indices}
    )
    vars(target).update(fields, _iterator=None)


_LOADER_FIELDS = tuple(vars(DataLoader(Dataset(), sampler=[])))
