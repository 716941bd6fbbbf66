"""`cached`, and the two forms of what it returns."""

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from rpcloader.cache import node_cache
from rpcloader.cache.call import call_through

P = ParamSpec("P")
R = TypeVar("R")


def cached(fn: Callable[P, R]) -> Callable[P, R]:
    """`fn`, with its results kept on each data node for all workers, epochs, ranks and trainers.

    `fn` must be pure: one that draws random numbers is refused. A result is used again only while
    the arguments, the code, the values that it reads and the files that it is given are the same.
    Each caller gets a copy of its own. Off a node, this just calls `fn`.
    """
    if not callable(fn):
        raise TypeError(
            f"cached needs a function or another callable, not a {type(fn).__name__}. Pass the "
            "function itself, as in cached(load). Put @cached below @classmethod or @property."
        )
    if isinstance(fn, staticmethod):
        raise TypeError("put @cached below @staticmethod, not above it")
    is_lazy = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
    if any(test(fn) for test in is_lazy):
        raise TypeError("cached needs a function that returns its result, not one that yields it")
    if not isinstance(fn, types.FunctionType) or _has_a_name_of_its_own(fn):
        return Cached(fn)

    # A real function, so that it takes the place of `fn`: as a method, and in pickles by name.
    @functools.wraps(fn)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        result: R = _call(fn, args, kwargs)
        return result

    return wrapper


def _has_a_name_of_its_own(fn: types.FunctionType) -> bool:
    return getattr(sys.modules.get(fn.__module__), "__dict__", {}).get(fn.__qualname__) is fn


class Cached(Generic[P, R]):
    """Stands beside a callable that keeps its own name. It can be pickled whenever that can."""

    def __init__(self, fn: Callable[P, R]) -> None:
        self.__wrapped__ = fn

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return _call(self.__wrapped__, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """In a class, it becomes a method if the callable would."""
        is_method = instance is not None and isinstance(self.__wrapped__, types.FunctionType)
        return types.MethodType(self, instance) if is_method else self

    def __repr__(self) -> str:
        return f"cached({self.__wrapped__!r})"


def _call(fn: Callable[..., R], args: tuple[Any, ...], kwargs: dict[str, Any]) -> R:
    if node_cache.current is None:
        return fn(*args, **kwargs)
    result: R = call_through(node_cache.current, fn, args, kwargs)
    return result
