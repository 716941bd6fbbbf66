"""Judges whether two nodes hold the same dataset, from its lists and from two probes on each."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

from rpcloader.net.messages import Description, Fingerprint, SampleField

_ABSENT = SampleField("", "no such field", -1, -1)
_Samples = dict[str, list[SampleField] | str]


class Difference(NamedTuple):
    """One field of one sample, as two probes found it."""

    key: str
    ours: SampleField
    theirs: SampleField

    @property
    def is_of_labels(self) -> bool:
        """Whole numbers, text and shapes, which no library version or CPU can change."""
        return self.ours.label != self.theirs.label

    def describe(self, here: str, there: str) -> str:
        ours, theirs = (
            repr(field.shown) if field.is_file_path else field.shown
            for field in (self.ours, self.theirs)
        )
        path = self.ours.path or self.theirs.path
        if ours == theirs:
            return f"at index {self.key}, {path} differs past its start, which is {ours}"
        return f"at index {self.key}, {path} is {ours} {here} but {theirs} {there}"


class Sampled(NamedTuple):
    """One replica's answers to the two probes, which load the same samples with one seed."""

    node: str
    first: Fingerprint
    second: Fingerprint

    @property
    def has_loaded_any(self) -> bool:
        return any(isinstance(fields, list) for fields in self.first.samples.values())

    @property
    def unrepeatable(self) -> Difference | None:
        return _worst(list(_differences(self.first.samples, self.second.samples)))


class Disagreement(NamedTuple):
    # False if rounding or chance may be the cause.
    is_certain: bool
    text: str


def unloadable(reference: Sampled, other: Sampled) -> str | None:
    """The error of `other`, if it has failed on all of the samples that could be compared."""
    samples = other.first.samples
    loaded = [key for key, fields in reference.first.samples.items() if isinstance(fields, list)]
    answers = [samples[key] for key in loaded if key in samples]
    if not other.has_loaded_any:
        answers += samples.values()
    errors = [answer for answer in answers if isinstance(answer, str)]
    return errors[0] if errors and len(errors) == len(answers) else None


def compare(ours: Sampled, theirs: Sampled) -> Disagreement | None:
    found = list(_differences(ours.first.samples, theirs.first.samples))
    if _only_roots_differ(found, ours.first, theirs.first):
        found = [each for each in found if not _is_of_paths(each)]
    varying = [each for each in (ours.unrepeatable, theirs.unrepeatable) if each]
    worst = _worst(found)
    if worst is None or any(each.is_of_labels or not worst.is_of_labels for each in varying):
        return None  # It differs on one node too, which has its own warning.
    # Samples that vary on one node may have matched labels there by chance.
    is_certain = worst.is_of_labels and not varying
    return Disagreement(is_certain, worst.describe(f"on {ours.node}", f"on {theirs.node}"))


def differences_on_one_node(ours: Fingerprint, theirs: Fingerprint) -> list[Difference]:
    return [
        *_differences(ours.samples, theirs.samples),
        *_differences(ours.collated, theirs.collated),
    ]


def not_repeatable(sampled: Sampled, difference: Difference) -> str:
    return (
        "this run is not repeatable: the same index and seed give different samples. On "
        f"{sampled.node}, {difference.describe('in one worker', 'in another')}. Seed the dataset's "
        'generators, and if it depends on its worker leave seeding at "auto". To accept this, '
        "pass WorkerPool(verify=False)."
    )


def _differences(ours: _Samples, theirs: _Samples) -> Iterator[Difference]:
    """A probe of slow samples stops early, so either may lack some."""
    for index, fields in ours.items():
        their_fields = theirs.get(index)
        if isinstance(fields, list) and isinstance(their_fields, list):
            for mine, other in zip_longest(fields, their_fields, fillvalue=_ABSENT):
                if (mine.label, mine.contents) != (other.label, other.contents):
                    yield Difference(index, mine, other)


def _worst(differences: list[Difference]) -> Difference | None:
    return max(differences, key=lambda each: each.is_of_labels, default=None)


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
