"""Judges whether two processes hold the same dataset, from its lists and from a few samples."""

import re
from collections.abc import Container
from typing import NamedTuple

from rpcloader.net.messages import Description, Fingerprint, SampleField
from rpcloader.payload.comparison.closeness import are_close

_ABSENT = SampleField("", "no such field", -1, -1)


class Difference(NamedTuple):
    """One field of one sample, as two probes found it."""

    key: str
    ours: SampleField
    theirs: SampleField

    @property
    def path(self) -> str:
        return self.ours.path or self.theirs.path

    @property
    def field(self) -> str:
        """The items of an inner list count as one field, since its length may vary."""
        outer, _, inner = self.path.partition("]")
        return outer + re.sub(r"\[\d+\]", "", inner)

    @property
    def is_beyond_rounding(self) -> bool:
        ours, theirs = self.ours, self.theirs
        if ours.label != theirs.label:
            return True
        return bool(ours.excerpt and theirs.excerpt and not are_close(ours.excerpt, theirs.excerpt))

    def describe(self, here: str, there: str) -> str:
        ours, theirs = (
            repr(field.shown) if field.is_file_path else field.shown
            for field in (self.ours, self.theirs)
        )
        if ours == theirs:
            return (
                f"at index {self.key}, {self.path} starts as {ours} both {here} and {there}, but "
                "differs further on"
            )
        return f"at index {self.key}, {self.path} is {ours} {here} but {theirs} {there}"


class Sampled(NamedTuple):
    """One node's answers to two probes. The second worker has another id and another history."""

    node: str
    first: Fingerprint
    second: Fingerprint
    # The fields on which even equal workers disagree, once that has been looked into.
    noisy_fields: frozenset[str] | None = None

    @property
    def has_loaded_any(self) -> bool:
        return self.first.has_loaded_any

    @property
    def varying_fields(self) -> set[str]:
        return {each.field for each in differences(self.first, self.second)}


def unloadable(reference: Sampled, other: Sampled) -> str | None:
    """The error of `other`, if it has failed on all of the samples that could be compared."""
    samples = other.first.samples
    loaded = [key for key, fields in reference.first.samples.items() if isinstance(fields, list)]
    answers = [samples[key] for key in loaded if key in samples]
    if not other.has_loaded_any:
        answers += samples.values()
    errors = [answer for answer in answers if isinstance(answer, str)]
    return errors[0] if errors and len(errors) == len(answers) else None


def compare(ours: Sampled, theirs: Sampled) -> str | None:
    """A field that varies on one node too says nothing about the nodes."""
    ignored = ours.noisy_fields
    if ignored is None:
        ignored = frozenset(ours.varying_fields | theirs.varying_fields)
    found = real_difference(ours.first, theirs.first, ignored)
    return found and found.describe(f"on {ours.node}", f"on {theirs.node}")


def real_difference(
    ours: Fingerprint, theirs: Fingerprint, ignored_fields: Container[str]
) -> Difference | None:
    """One that neither rounding nor another root folder explains."""
    found = [each for each in differences(ours, theirs) if each.field not in ignored_fields]
    if _only_roots_differ(found, ours, theirs):
        found = [each for each in found if not _is_of_paths(each)]
    return next((each for each in found if each.is_beyond_rounding), None)


def differences(ours: Fingerprint, theirs: Fingerprint) -> list[Difference]:
    """Of any bit. A probe of slow samples stops early, so either may lack some."""
    found = []
    for mine, others in ((ours.samples, theirs.samples), (ours.collated, theirs.collated)):
        for key, fields in mine.items():
            their_fields = others.get(key)
            if isinstance(fields, list) and isinstance(their_fields, list):
                found += _differences_in(key, fields, their_fields)
    return found


def _differences_in(
    key: str, ours: list[SampleField], theirs: list[SampleField]
) -> list[Difference]:
    mine, others = ({field.path: field for field in fields} for fields in (ours, theirs))
    pairs = ((mine.get(path, _ABSENT), others.get(path, _ABSENT)) for path in mine | others)
    return [
        Difference(key, a, b) for a, b in pairs if (a.label, a.contents) != (b.label, b.contents)
    ]


def not_repeatable(node: str, difference: Difference) -> str:
    return (
        "this run is not repeatable: the same index and seed give different samples. On "
        f"{node}, {difference.describe('in one worker', 'in another')}. Seed the dataset's "
        'generators, and if it depends on its worker leave seeding at "auto". To accept this, '
        "pass WorkerPool(verify=False)."
    )


def other_package(wanted: dict[str, str], description: Description) -> str | None:
    """The name of one that the node has in another version."""
    theirs = description.libraries
    return next((name for name, ours in wanted.items() if theirs.get(name, ours) != ours), None)


def _is_of_paths(difference: Difference) -> bool:
    return difference.ours.is_file_path and difference.theirs.is_file_path


def _only_roots_differ(found: list[Difference], ours: Fingerprint, theirs: Fingerprint) -> bool:
    """Whether each node has the same files under a root of its own, such as its scratch folder.

    Class folders in another order look like that too, but then both nodes use both folders.
    """
    roots = {_roots(each.ours.shown, each.theirs.shown) for each in found if _is_of_paths(each)}
    our_roots, their_roots = {mine for mine, _ in roots}, {other for _, other in roots}
    return (
        len(roots) == len(our_roots) == len(their_roots)
        and all(root.endswith("/") or not root for root in our_roots | their_roots)
        and not any(_share_a_root(mine, other, ours, theirs) for mine, other in roots)
    )


def _roots(ours: str, theirs: str) -> tuple[str, str]:
    """What is left of each without the names that both end in."""
    mine, other = ours.split("/"), theirs.split("/")
    if mine[-1] != other[-1]:
        return ours + "?", theirs + "?"
    while mine and other and mine[-1] == other[-1]:
        del mine[-1], other[-1]
    return "".join(f"{name}/" for name in mine), "".join(f"{name}/" for name in other)


def _share_a_root(mine: str, other: str, ours: Fingerprint, theirs: Fingerprint) -> bool:
    if mine.startswith(other) or other.startswith(mine):
        return False  # One root lies inside the other, so all its paths are under both.
    return _has_path_under(ours, other) or _has_path_under(theirs, mine)


def _has_path_under(fingerprint: Fingerprint, root: str) -> bool:
    samples = (fields for fields in fingerprint.samples.values() if isinstance(fields, list))
    return any(f.is_file_path and f.shown.startswith(root) for fields in samples for f in fields)


def reordered_list(ours: Description, theirs: Description) -> str | None:
    """The path of a list that has the same items on both nodes, but in another order."""
    for path, (items, order) in ours.orders.items():
        their_items, their_order = theirs.orders.get(path, (items, order))
        if items == their_items and order != their_order:
            return path
    return None
