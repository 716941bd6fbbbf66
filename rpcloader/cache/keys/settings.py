"""Adds to a key the settings that follow the trainer, and that code reads without naming them."""

import locale
import os
import time
from collections.abc import Set

from rpcloader.cache.keys.digest import SCALARS, Digest
from rpcloader.usercode.library_settings import LIBRARY_SETTINGS

# An argument from one of these packages stands for values that the package holds. The registries of
# other packages would cost too much to read on every call.
CONFIGURATION_PACKAGES = frozenset(["absl", "gin", "hydra", "omegaconf"])


def add_switches(digest: Digest) -> None:
    """Adds the time zone, the locale, and every library's settings that are plain values."""
    digest.say(os.environ.get("TZ"), time.tzname, time.timezone, locale.setlocale(locale.LC_ALL))
    for setting in LIBRARY_SETTINGS.values():
        for name, value in (setting.changes() or {}).items():
            if type(name) is str and type(value) in (*SCALARS, str):
                digest.say(name, value)


def add_registries(digest: Digest, only: Set[str] | None = None) -> None:
    """Adds all settings of the packages that the digest has met, and of those that they lead to.

    Those of other packages stay out, because Hydra's, for one, differ in every run.
    """
    # torch's settings stay out too. A worker keeps its own state in the table of collations, and
    # safe globals decide only whether a load fails.
    done = {"torch"}
    while packages := (digest.packages if only is None else digest.packages & only) - done:
        done |= packages
        for name, setting in LIBRARY_SETTINGS.items():
            if setting.module.partition(".")[0] in packages:
                digest.add_unless_ignored(setting.changes(), name)
