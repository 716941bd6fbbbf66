"""Lets a loader that Lightning Fabric has set up resume exactly.

Fabric's wrapper calls `set_epoch` with its own count of passes, which starts at 0 in a resumed run.
So that count goes into the loader's checkpoint, and back into the wrapper.
"""

import functools
from collections.abc import Callable, Hashable, Iterator
from inspect import BoundArguments
from types import ModuleType
from typing import Any

from torch.utils.data import DataLoader

from rpcloader.errors import warn_user
from rpcloader.integrations.patch_function import intercept
from rpcloader.introspection.object_graph import optional_attribute
from rpcloader.trainer.epochs import sampling
from rpcloader.trainer.remote_loader import training_loops
from rpcloader.trainer.remote_loader.loader import RemoteDataLoader, core_of

# The wrapper copies its loader's attributes, but none of its methods.
_METHODS = ("state_dict", "load_state_dict", "skipped", "stats", "replay", "profile", "close")


def install(module: ModuleType) -> None:
    if _with_wrapped_samplers not in sampling.generator_owner_rules:  # Fabric has two packages.
        sampling.generator_owner_rules.append(_with_wrapped_samplers)
    kind: Any = getattr(module.wrappers, "_FabricDataLoader", None)
    if kind is None or not {"_dataloader", "_num_iter_calls"} <= {*kind.__init__.__code__.co_names}:
        warn_user(
            f"rpcloader does not know this version of {module.__name__}. A resumed run may repeat "
            "earlier epochs' order. Use Lightning 2.6."
        )
        return
    iterate = kind.__iter__

    @functools.wraps(iterate)
    def __iter__(wrapper: Any) -> Iterator[Any]:
        loader, count = wrapper._dataloader, wrapper._num_iter_calls
        # XLA wraps the loader again, and a subclass that defines `__eq__` has no hash.
        if isinstance(loader, DataLoader) and isinstance(loader, Hashable):
            wrapper._num_iter_calls = training_loops.begin_pass(loader, count)
        yield from iterate(wrapper)

    kind.__iter__, kind.__getattr__ = __iter__, _method_of_loader
    intercept(module.utilities.data, "_update_dataloader", "dataloader", _rebuild)


def _with_wrapped_samplers(samplers: list[Any]) -> list[Any]:
    """Lightning's distributed sampler hides the one that it wraps, such as torchdata's shuffle."""
    wrappers = (each for each in samplers if type(each).__name__ == "DistributedSamplerWrapper")
    inner = (optional_attribute(optional_attribute(w, "dataset"), "_sampler") for w in wrappers)
    return samplers + [each for each in inner if type(each).__module__.startswith("torchdata.")]


def _method_of_loader(wrapper: object, name: str) -> Any:
    loader = vars(wrapper).get("_dataloader")
    if name in _METHODS and isinstance(loader, RemoteDataLoader):
        return getattr(loader, name)
    raise AttributeError(f"{type(wrapper).__name__!r} object has no attribute {name!r}")


def _rebuild(rebuild: Callable[..., Any], call: BoundArguments) -> Any:
    """Fabric builds a new loader to add its sampler. That one must not lose a loaded checkpoint."""
    source, rebuilt = call.arguments["dataloader"], rebuild(*call.args, **call.kwargs)
    if isinstance(source, RemoteDataLoader) and core_of(source).progress.resume:
        rebuilt.load_state_dict(source.state_dict())
    return rebuilt
