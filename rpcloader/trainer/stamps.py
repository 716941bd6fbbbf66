"""Remembers which values of the user's variables the nodes have, and tells when they change."""

import sys
import weakref
from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from rpcloader.trainer.references import variable_pickler
from rpcloader.wire.codec import TooLarge, classes_by_token
from rpcloader.wire.digests import digest_of
from rpcloader.wire.lengths import length_of
from rpcloader.wire.variables import MISSING, Place

# Looked at again before every epoch, so a larger value is known by its identity and length alone.
_MAX_DIGESTED_BYTES = 1 << 20


def holder_of(place: Place) -> object:
    roots = classes_by_token() if place.kind == "class" else sys.modules
    return place.holder_in(roots.get(place.owner))


def value_at(place: Place) -> object:
    return place.value_in(holder_of(place))


@dataclass(frozen=True)
class Stamp:
    known_by: Literal["content", "length", "identity", "nothing"]
    number: int | None
    # Not an id, which a later value could get too. Weak if the value allows that.
    reference: weakref.ref[Any] | tuple[object] | None

    @classmethod
    def of(cls, value: object) -> "Stamp":
        try:
            digest = digest_of(variable_pickler(_MAX_DIGESTED_BYTES).pack(value))
        except TooLarge:
            return cls("length", length_of(value), _refer_to(value))
        except Exception:
            return cls("nothing", None, None)  # It can't be sent; the survey reports why.
        return cls("content", digest, _refer_to(value))

    @classmethod
    def by_identity(cls, value: object) -> "Stamp":
        return cls("identity", None, _refer_to(value))

    def is_of(self, value: object) -> bool:
        if isinstance(self.reference, weakref.ref):
            return value is not None and self.reference() is value
        return self.reference is not None and self.reference[0] is value

    def fits(self, value: object) -> bool:
        if self.known_by == "identity":
            return self.is_of(value)
        if self.known_by == "length":
            return self.is_of(value) and length_of(value) == self.number
        if self.is_of(value) and _is_constant(value):
            return True
        now = Stamp.of(value)
        return (now.known_by, now.number) == (self.known_by, self.number)

    def __reduce__(self) -> tuple[Any, ...]:
        return Stamp, (self.known_by, self.number, (MISSING,) if self.is_of(MISSING) else None)


def _is_constant(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return value is None or type(value) in (bool, int, float, str, bytes)


def _refer_to(value: object) -> weakref.ref[Any] | tuple[object]:
    try:
        return weakref.ref(value)
    except TypeError:
        return (value,)


@dataclass(frozen=True)
class Sent:
    stamps: dict[Place, Stamp] = field(default_factory=dict)
    # The modules and classes that the code reaches, and the names that it could look up in them.
    holders: frozenset[Place] = frozenset()
    attributes: frozenset[str] = frozenset()

    def __or__(self, other: "Sent") -> "Sent":
        return Sent(
            self.stamps | other.stamps,
            self.holders | other.holders,
            self.attributes | other.attributes,
        )

    def without(self, modules: Container[str]) -> "Sent":
        kept = {
            place: stamp
            for place, stamp in self.stamps.items()
            if place.kind != "module" or place.owner not in modules
        }
        return replace(self, stamps=kept)

    def unstamped(self) -> list[Place]:
        named = (
            holder.inside(name)
            for holder in self.holders
            for name in self.attributes & getattr(_object_at(holder), "__dict__", {}).keys()
        )
        return sorted(place for place in named if place not in self.stamps)

    def changed(self) -> list[Place]:
        """Sorted, so that a class comes before its attributes."""
        return sorted(p for p, stamp in self.stamps.items() if not stamp.fits(value_at(p)))


def _object_at(place: Place) -> object:
    return value_at(place) if place.path else holder_of(place)
