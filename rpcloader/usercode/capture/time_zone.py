"""Describes the trainer's time zone so that a node can take it on, with or without tzdata."""

import functools
import os
from pathlib import Path

from rpcloader.payload.steps import TimeZone, utc_offsets

_SYSTEM_ZONE = "/etc/localtime"
_ZONE_FOLDER = "/usr/share/zoneinfo"


def current() -> TimeZone:
    return TimeZone(utc_offsets(), _other_names(os.environ.get("TZ")))


@functools.lru_cache(maxsize=4)
def _other_names(variable: str | None) -> tuple[str, ...]:
    """The system's zone is among them, since a new $TZ has no effect until time.tzset()."""
    named = _rule_in(os.path.join(_ZONE_FOLDER, variable.lstrip(":"))) if variable else ""
    system = os.path.realpath(_SYSTEM_ZONE).partition("/zoneinfo/")[2]
    return tuple(filter(None, (named, system, _rule_in(_SYSTEM_ZONE), "UTC0")))


def _rule_in(path: str) -> str:
    """A zone's file ends in its present rule, in the form that $TZ takes: CET-1CEST,M3.5.0,..."""
    try:
        contents = Path(path).read_bytes()
    except OSError:
        return ""  # $TZ is such a rule itself, or the system has no zone.
    has_rule = contents.startswith(b"TZif") and contents.endswith(b"\n")
    return contents.split(b"\n")[-2].decode(errors="replace") if has_rule else ""
