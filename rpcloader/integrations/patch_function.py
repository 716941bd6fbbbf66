"""Routes the calls of a framework's function through a hook of ours.

Rebinding the name would miss every `from timm.data import create_loader` that has already run, so
some import orders would load locally. The function object therefore stays, and gets new code.
"""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from rpcloader.errors import warn_user

# A hook takes the original function, and the call's arguments with the defaults filled in.
Hook = Callable[[Callable[..., Any], inspect.BoundArguments], Any]
_HOOK_PARAMETER = "rpcloader_hook"


def _relay(*args: Any, rpcloader_hook: Any, **kwargs: Any) -> Any:
    # This code runs with the framework's globals, so it can't use this module's.
    return rpcloader_hook(args, kwargs)


def intercept(module: ModuleType, name: str, parameter: str, hook: Hook) -> None:
    """Hooks `module.name`, or warns if that is not a plain function that takes `parameter`."""
    function = inspect.unwrap(getattr(module, name, None), stop=_is_hooked)  # type: ignore[arg-type]
    if _is_hooked(function):
        return
    if (
        not isinstance(function, FunctionType)
        or function.__closure__
        or parameter not in inspect.signature(function).parameters
    ):
        warn_unsupported(f"{module.__name__}.{name} is not a plain function of `{parameter}`")
        return
    signature = inspect.signature(function)
    original = FunctionType(function.__code__, function.__globals__, name, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(original, function)
    del vars(original)["__wrapped__"]

    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError:
            return original(*args, **kwargs)  # Raises Python's own error for the bad call.
        bound.apply_defaults()
        return hook(original, bound)

    vars(function)["__wrapped__"] = original  # `inspect` then shows the original signature.
    function.__kwdefaults__ = {_HOOK_PARAMETER: call}
    function.__code__ = _relay.__code__


def _is_hooked(function: object) -> bool:
    return _HOOK_PARAMETER in (getattr(function, "__kwdefaults__", None) or ())


def warn_unsupported(finding: str) -> None:
    warn_user(
        f"{finding}, so rpcloader does not support this version of that package. The loaders that "
        "it builds will load on this machine, or wait for the nodes at each batch. Pass them to "
        "rpcloader.integrations.make_remote(loader, workers=...), or use another version."
    )
