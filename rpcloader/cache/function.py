"""`cached`, and the two forms of what it returns."""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, Generic, ParamSpec, TypeVar, overload

from rpcloader.cache import node_cache
from rpcloader.cache.call import call_through

P = ParamSpec("P")
R = TypeVar("R")


@overload
def cached(
    fn: Callable[P, R], *, ignore: str | Iterable[str] = (), version: object = None
) -> Callable[P, R]: ...


@overload
def cached(
    *, ignore: str | Iterable[str] = (), version: object = None
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...


def cached(fn: Any = ..., *, ignore: str | Iterable[str] = (), version: object = None) -> Any:
    """`fn`, with its results kept on each data node for all workers, epochs, ranks and trainers.

    A result is used again only while the arguments, the code, the object behind a method, the
    globals that the code names and the files that the call read are the same. A function that
    draws random numbers is refused. Each caller gets its own copy. Off a node, this calls `fn`.

    Args:
        fn: Any callable. Leave it out to get a decorator, as in `@cached(version=2)`.
        ignore: Names of arguments, attributes and globals that have no bearing on the result,
            such as `"transform"` or `"args.lr"`. They are left out of the key.
        version: A stand-in for inputs that can't be seen, such as a URL's contents. Without it,
            a call with such inputs is not cached. Change it whenever they change.
    """
    ignored = (ignore,) if isinstance(ignore, str) else tuple(ignore)
    if not all(isinstance(name, str) for name in ignored):
        raise TypeError(f'ignore= takes names, as in ignore=["transform"], not {ignore!r}')
    if not isinstance(version, str | int | float | None):
        raise TypeError(f"version= takes a string or a number, not a {type(version).__name__}")
    if fn is ...:
        return functools.partial(cached, ignore=ignored, version=version)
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
        return Cached(fn, ignored, version)

    # The wrapper is a real function, so that it can take the place of `fn` as a method and in
    # pickles.
    @functools.wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return _call(fn, args, kwargs, ignored, version)

    return wrapper


def _has_a_name_of_its_own(fn: types.FunctionType) -> bool:
    return getattr(sys.modules.get(fn.__module__), "__dict__", {}).get(fn.__qualname__) is fn


class Cached(Generic[P, R]):
    """Wraps a callable that keeps its own name. It can be pickled whenever the callable can."""

    # Stored pickles may lack these attributes.
    _ignore: tuple[str, ...] = ()
    _version: object = None

    def __init__(self, fn: Callable[P, R], ignore: tuple[str, ...], version: object) -> None:
        self.__wrapped__, self._ignore, self._version = fn, ignore, version

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return _call(self.__wrapped__, args, kwargs, self._ignore, self._version)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """In a class, the wrapper becomes a method if the callable would."""
        is_method = instance is not None and isinstance(self.__wrapped__, types.FunctionType)
        return types.MethodType(self, instance) if is_method else self

    def __repr__(self) -> str:
        return f"cached({self.__wrapped__!r})"


def _call(
    fn: Callable[..., R],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    ignore: tuple[str, ...] = (),
    version: object = None,
) -> R:
    if node_cache.current is None:
        return fn(*args, **kwargs)
    result: R = call_through(node_cache.current, fn, args, kwargs, ignore, version)
    return result
