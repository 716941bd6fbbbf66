"""Remembers which values of the user's variables the nodes have, and tells when they change."""

import math
import sys
import weakref
from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from rpcloader.payload.comparison.checksums import checksum_of
from rpcloader.payload.comparison.outline import Outline
from rpcloader.payload.pickling import Payload, classes_by_token, pack_request
from rpcloader.payload.variables import MISSING, VariablePath
from rpcloader.stored_names import stable_name, with_renamed_fields
from rpcloader.usercode.capture.pickle_by_reference import variable_pickler
from rpcloader.usercode.library_settings import LIBRARY_SETTINGS


def holder_of(where: VariablePath) -> object:
    roots = classes_by_token() if where.kind == "class" else sys.modules
    return where.holder_in(roots.get(where.owner))


def value_at(where: VariablePath) -> object:
    if where.kind == "library":
        return LIBRARY_SETTINGS[where.path].changes()
    return where.value_in(holder_of(where))


@stable_name
@dataclass(frozen=True)
class ValueFingerprint:
    """Enough about a value to tell later whether the variable still has it."""

    # A fingerprint "per node" fits any value. Old pickles have further kinds, which fit none.
    known_by: Literal["content", "outline", "identity", "per node"]
    number: int | None
    # An id would not do, since a later value could get the same. The reference is weak if it can
    # be.
    reference: weakref.ref[Any] | tuple[object] | None

    @classmethod
    def of(cls, value: object, packed: Payload | None = None) -> "ValueFingerprint":
        """Fingerprints a value. `packed` is its payload, if a variable_pickler has made one."""
        try:
            checksum = checksum_of(packed or variable_pickler(math.inf).pack(value))
        except Exception:  # Pickling runs the user's code, which may raise anything.
            return cls("outline", checksum_of(pack_request(Outline.of(value))), _refer_to(value))
        return cls("content", checksum, _refer_to(value))

    @classmethod
    def by_identity(cls, value: object) -> "ValueFingerprint":
        return cls("identity", None, _refer_to(value))

    def is_of(self, value: object) -> bool:
        if isinstance(self.reference, weakref.ref):
            return value is not None and self.reference() is value
        return self.reference is not None and self.reference[0] is value

    def fits(self, value: object) -> bool:
        if self.known_by == "identity":
            return self.is_of(value)
        if self.known_by == "per node":
            return True
        if self.is_of(value) and _is_constant(value):
            return True
        now = ValueFingerprint.of(value)
        return (now.known_by, now.number) == (self.known_by, self.number)

    def __reduce__(self) -> tuple[Any, ...]:
        return ValueFingerprint, (
            self.known_by,
            self.number,
            (MISSING,) if self.is_of(MISSING) else None,
        )


def _is_constant(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return value is None or type(value) in (bool, int, float, str, bytes)


def _refer_to(value: object) -> weakref.ref[Any] | tuple[object]:
    try:
        return weakref.ref(value)
    except TypeError:
        return (value,)


@stable_name
@dataclass(frozen=True)
class SentGlobals:
    """The variables that a set of build steps gives the nodes. It never changes."""

    fingerprints: dict[VariablePath, ValueFingerprint] = field(default_factory=dict)
    # The modules and classes that the code reaches, and the names that it could look up in them.
    holders: frozenset[VariablePath] = frozenset()
    attributes: frozenset[str] = frozenset()

    __setstate__ = with_renamed_fields(stamps="fingerprints")

    def __or__(self, other: "SentGlobals") -> "SentGlobals":
        return SentGlobals(
            self.fingerprints | other.fingerprints,
            self.holders | other.holders,
            self.attributes | other.attributes,
        )

    def without(self, modules: Container[str]) -> "SentGlobals":
        kept = {
            where: fingerprint
            for where, fingerprint in self.fingerprints.items()
            if where.kind != "module" or where.owner not in modules
        }
        return replace(self, fingerprints=kept)

    def unsent(self) -> list[VariablePath]:
        named = (
            holder.inside(name)
            for holder in self.holders
            for name in self.attributes & getattr(_object_at(holder), "__dict__", {}).keys()
        )
        return sorted(where for where in named if where not in self.fingerprints)

    def changed(self) -> list[VariablePath]:
        """Returns the changed variables, sorted so that a class precedes its attributes."""
        return sorted(
            p for p, fingerprint in self.fingerprints.items() if not fingerprint.fits(value_at(p))
        )


def _object_at(where: VariablePath) -> object:
    return value_at(where) if where.path else holder_of(where)
