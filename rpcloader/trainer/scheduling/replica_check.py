"""Judges whether two nodes hold the same dataset, from its lists and from two probes on each."""

import enum
from typing import NamedTuple

from rpcloader.net.messages import Description, Fingerprint


class Agreement(enum.Enum):
    SAME = enum.auto()
    CONTENTS_DIFFER = enum.auto()
    LABELS_DIFFER = enum.auto()


class Sampled(NamedTuple):
    """One replica's answers to the two probes, which load the same samples with one seed."""

    node: str
    first: Fingerprint
    second: Fingerprint

    @property
    def repeats(self) -> bool:
        return _same(self.first.contents, self.second.contents)

    @property
    def labels_repeat(self) -> bool:
        return _same(self.first.labels, self.second.labels)


def _same(ours: list[int], theirs: list[int]) -> bool:
    """A probe of slow samples stops early, and gives 0 for a sample that raised."""
    return all(a == b for a, b in zip(ours, theirs, strict=False) if a and b)


def compare(ours: Sampled, theirs: Sampled) -> Agreement:
    labels_differ = not _same(ours.first.labels, theirs.first.labels)
    if ours.repeats and theirs.repeats:
        if labels_differ:
            return Agreement.LABELS_DIFFER
        if not _same(ours.first.contents, theirs.first.contents):
            return Agreement.CONTENTS_DIFFER
    elif labels_differ and ours.labels_repeat and theirs.labels_repeat:
        # Samples that vary on one node may have matched labels there by chance, so only warn.
        return Agreement.CONTENTS_DIFFER
    return Agreement.SAME


def reordered_list(ours: Description, theirs: Description) -> str | None:
    """The path of a list that has the same items on both nodes, but in another order."""
    for path, (items, order) in ours.orders.items():
        their_items, their_order = theirs.orders.get(path, (items, order))
        if items == their_items and order != their_order:
            return path
    return None
