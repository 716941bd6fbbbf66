"""Notices, in a few microseconds, that something behind a fingerprint may have changed."""

import operator
from collections.abc import Callable, Collection
from itertools import chain
from typing import Any

# Of a larger container only the length is watched.
MAX_ITEMS = 256


class Watch:
    """Remembers which object stood in each place. An equal one in its place is a false alarm."""

    def __init__(self) -> None:
        self._containers: list[Collection[Any]] = []
        self._lengths: list[int] = []
        self._small: list[Collection[Any]] = []
        self._items: list[object] = []
        self._places: list[tuple[Callable[[], object], object]] = []
        self._figures: list[tuple[Callable[[], object], object]] = []

    def items(self, container: Collection[Any]) -> None:
        """A list, a set or a live view of a dict."""
        self._containers.append(container)
        self._lengths.append(len(container))
        if len(container) <= MAX_ITEMS:
            self._small.append(container)
            self._items += container

    def place(self, look: Callable[[], Any]) -> Any:
        """A variable or an attribute. Returns what is there now."""
        self._places.append((look, found := look()))
        return found

    def figure(self, measure: Callable[[], Any]) -> Any:
        """Something that is made anew for each look, and so is compared by value."""
        self._figures.append((measure, found := measure()))
        return found

    def accept_changes(self) -> None:
        """What is in each place now becomes what is expected there."""
        self._lengths = list(map(len, self._containers))
        self._small = [each for each in self._small if len(each) <= MAX_ITEMS]
        self._items = list(chain.from_iterable(self._small))
        self._places = [(look, look()) for look, _ in self._places]
        self._figures = [(measure, measure()) for measure, _ in self._figures]

    def is_unchanged(self) -> bool:
        return (
            list(map(len, self._containers)) == self._lengths
            and all(map(operator.is_, chain.from_iterable(self._small), self._items))
            and all(look() is found for look, found in self._places)
            and all(measure() == found for measure, found in self._figures)
        )
