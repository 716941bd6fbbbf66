"""Judges whether two processes hold the same dataset, from its lists and from a few samples."""

import re
from collections.abc import Container
from typing import NamedTuple

from rpcloader.net.messages import Description, Fingerprint, SampleField
from rpcloader.payload.comparison.closeness import are_close

_ABSENT = SampleField("", "no such field", -1, -1)
_SAME_DATA = (
    "Give every node the same files, and build lists in a fixed order: sort what glob, listdir "
    "or a set returns. If the difference is meant, pass WorkerPool(verify=False)."
)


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
        """The path without the indices of inner lists, whose lengths may vary."""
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
    """One node's answers to two probes, from workers that differ in id and in history."""

    node: str
    first: Fingerprint
    second: Fingerprint
    # The fields on which even equal workers disagree. None until that has been tested.
    noisy_fields: frozenset[str] | None = None

    @property
    def has_loaded_any(self) -> bool:
        return self.first.has_loaded_any

    @property
    def varying_fields(self) -> set[str]:
        return {each.field for each in differences(self.first, self.second)}


class Standard:
    """What a deployment's replicas must match. The first replica to show a part sets that part.

    Each check returns the user's message if the replica differs, and otherwise None.
    """

    def __init__(self, expected_length: int | None, packages: dict[str, str]) -> None:
        self.sampled: Sampled | None = None
        self.order_warning = ""
        self._packages = packages
        # Each of these comes with the name of its source.
        self._first_built: tuple[str, Description] | None = None
        self._length: tuple[str, int | None] | None = None
        if expected_length is not None:
            self._length = ("the trainer", expected_length)

    def check_built(self, node: str, description: Description) -> str | None:
        return (
            self.check_length(node, description.length)
            or self._check_order(node, description)
            or self._check_packages(node, description)
        )

    def check_length(self, node: str, length: int | None) -> str | None:
        source, expected = self._length = self._length or (node, length)
        if length == expected:
            return None
        return f"the dataset has length {length} on {node} but {expected} on {source}. {_SAME_DATA}"

    def check_samples(self, sampled: Sampled) -> str | None:
        found = compare(self.sampled, sampled) if self.sampled else None
        return found and f"the same indices give different samples: {found}. {_SAME_DATA}"

    def _check_order(self, node: str, description: Description) -> str | None:
        first, expected = self._first_built = self._first_built or (node, description)
        if path := _reordered_list(expected, description):
            finding = f"{path} has its items in another order on {node} than on {first}."
            # A stream can't be probed to see whether that matters: probes would use up samples.
            if description.iterable:
                return f"{finding} {_SAME_DATA}"
            self.order_warning = f"{finding} Samples may be repeated and skipped. {_SAME_DATA}"
        return None

    def _check_packages(self, node: str, description: Description) -> str | None:
        for name, ours in self._packages.items():
            if (theirs := description.libraries.get(name, ours)) != ours:
                return (
                    f"the trainer has {name} {ours}, and {node} has {name} {theirs}. A stream "
                    "can't be compared without using up its samples, so nothing shows that the two "
                    "read it alike. Install the same version there, or pass "
                    "WorkerPool(verify=False)."
                )
        return None


def unloadable(reference: Sampled, other: Sampled) -> str | None:
    """Returns the error of `other`, if it failed on all the samples that could be compared."""
    samples = other.first.samples
    loaded = [key for key, fields in reference.first.samples.items() if isinstance(fields, list)]
    answers = [samples[key] for key in loaded if key in samples]
    if not other.has_loaded_any:
        answers += samples.values()
    errors = [answer for answer in answers if isinstance(answer, str)]
    return errors[0] if errors and len(errors) == len(answers) else None


def compare(ours: Sampled, theirs: Sampled) -> str | None:
    """Describes a difference between two nodes, ignoring fields that vary on one node too."""
    ignored = ours.noisy_fields
    if ignored is None:
        ignored = frozenset(ours.varying_fields | theirs.varying_fields)
    found = real_difference(ours.first, theirs.first, ignored)
    return found and found.describe(f"on {ours.node}", f"on {theirs.node}")


def real_difference(
    ours: Fingerprint, theirs: Fingerprint, ignored_fields: Container[str]
) -> Difference | None:
    """Finds a difference that neither rounding nor another root folder explains."""
    found = [each for each in differences(ours, theirs) if each.field not in ignored_fields]
    if _only_roots_differ(found, ours, theirs):
        found = [each for each in found if not _is_of_paths(each)]
    return next((each for each in found if each.is_beyond_rounding), None)


def differences(ours: Fingerprint, theirs: Fingerprint) -> list[Difference]:
    """Lists the fields that differ in any bit. A slow probe stops early, and may lack samples."""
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
    """Returns the two paths without the trailing names that they have in common."""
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


def _reordered_list(ours: Description, theirs: Description) -> str | None:
    """Finds the path of a list that has the same items on both nodes, but in another order."""
    for path, (items, order) in ours.orders.items():
        their_items, their_order = theirs.orders.get(path, (items, order))
        if items == their_items and order != their_order:
            return path
    return None
