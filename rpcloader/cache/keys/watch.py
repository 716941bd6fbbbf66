"""Notices, in a few microseconds, that an object behind a digest may have changed.

Hashing a dataset with a million paths takes far too long to do for every call.
"""

import operator
import types
from collections.abc import Callable, Collection
from itertools import chain, islice
from typing import Any

# Of a longer container, only the length and a sample of the items are watched.
MAX_ITEMS = 256
_SAMPLED_ITEMS = 32


class Watch:
    """Remembers which object stood in each place, and the dotted name of that place."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._containers: list[Collection[Any]] = []
        self._lengths: list[int] = []
        self._items: list[object] = []
        self._looks: list[tuple[str, Callable[[], Any], Callable[[Any, Any], bool], object]] = []

    def container(self, name: str, container: Any) -> None:
        """Watches a list, a set or a mapping: all of a short one, and a sample of a long one."""
        views = [container]
        if issubclass(type(container), dict):  # A subclass's own methods may return copies.
            views = [dict.keys(container), dict.values(container)]
        elif type(container) is types.MappingProxyType:
            views = [container.keys(), container.values()]
        for view in views:
            (self.sample if len(view) > MAX_ITEMS else self.items)(name, view)

    def items(self, name: str, container: Collection[Any]) -> None:
        """Watches every item of a list, a set or a live view of a dict."""
        self._names.append(name)
        self._containers.append(container)
        self._lengths.append(len(container))
        self._items += container

    def sample(self, name: str, container: Collection[Any]) -> None:
        """Watches enough of a long container to notice a shuffle, a sort or a new filling."""

        def look() -> list[object]:
            if isinstance(container, list):
                return container[:: len(container) // _SAMPLED_ITEMS + 1]
            return list(islice(container, _SAMPLED_ITEMS))

        self.value(name, container.__len__, operator.eq)
        self.value(name, look, _are_identical)

    def value(self, name: str, look: Callable[[], Any], same: Any = operator.is_) -> Any:
        """Watches whatever `look` returns, and returns its present value."""
        self._looks.append((name, look, same, found := look()))
        return found

    def changed(self) -> str | None:
        """Returns the name of a place that now holds another object, even an equal one."""
        for name, look, same, found in self._looks:
            if not same(look(), found):
                return name
        if list(map(len, self._containers)) == self._lengths and _are_identical(
            chain.from_iterable(self._containers), self._items
        ):
            return None
        items = iter(self._items)
        for name, now, length in zip(self._names, self._containers, self._lengths, strict=True):
            before = list(islice(items, length))
            for place, item in enumerate(list(now)):
                if place >= length or item is not before[place]:
                    keys = list(getattr(now, "mapping", ()))
                    return f"{name}.{keys[place]}" if keys and type(keys[place]) is str else name
            if len(now) != length:
                break
        return name


def _are_identical(items: Any, others: Any) -> bool:
    return all(map(operator.is_, items, others))
