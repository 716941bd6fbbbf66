"""Gives a node's process the trainer's time zone and locale, which the C library keeps."""

import locale
import os
import time

from rpcloader.errors import DatasetMismatchError
from rpcloader.payload.steps import TimeZone, utc_offsets


def adopt_time_zone(zone: TimeZone) -> None:
    """The trainer's $TZ is in force by now. The C library takes an unknown zone for UTC."""
    for name in zone.other_names:
        if utc_offsets() == zone.offsets:
            return
        os.environ["TZ"] = name
        time.tzset()
    if utc_offsets() != zone.offsets:
        raise DatasetMismatchError(
            "this node can't take on the trainer's time zone. Install tzdata there, or keep each "
            'node\'s own zone with WorkerPool(per_node=["TZ"]).'
        )


def adopt_locale(names: tuple[tuple[str, str], ...]) -> None:
    for category, name in names:
        # Python sets LC_CTYPE by itself, and in effect takes only the encoding from it.
        is_utf8 = category == "LC_CTYPE" and name.lower().endswith((".utf-8", ".utf8"))
        if not (_set(category, name) or (is_utf8 and _set(category, "C.UTF-8"))):
            raise DatasetMismatchError(
                f"this node lacks the locale {name!r}, which the trainer uses for {category}. "
                'Install it, or keep each node\'s own locale with WorkerPool(per_node=["LC_*"]).'
            )


def _set(category: str, name: str) -> bool:
    try:
        locale.setlocale(getattr(locale, category), name)
    except locale.Error:
        return False
    return True
