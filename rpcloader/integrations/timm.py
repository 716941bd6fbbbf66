"""Makes timm's `create_loader` return a remote loader when it is given a RemoteDataset."""

from collections.abc import Callable
from inspect import BoundArguments
from types import ModuleType
from typing import Any

from rpcloader.integrations import rebuild
from rpcloader.integrations.find_handle import holds_handle
from rpcloader.integrations.patch_function import intercept, warn_unsupported


def install(module: ModuleType) -> None:
    intercept(module, "create_loader", "dataset", _create)


def _create(create: Callable[..., Any], call: BoundArguments) -> Any:
    if not holds_handle(call.arguments["dataset"]):
        return create(*call.args, **call.kwargs)
    if call.arguments.get("use_multi_epochs_loader"):
        # That class only saves the time to start workers, and the nodes start them in advance.
        call.arguments["use_multi_epochs_loader"] = False
    built = create(*call.args, **call.kwargs)
    try:
        # timm has no `prefetch_factor`, so the loader's value is torch's default and can go.
        return rebuild.make_remote(built, prefetch_factor=None)
    except rebuild.UnexpectedLoaderError as error:
        warn_unsupported(f"timm's create_loader gave an unknown loader ({error})")
        return built
