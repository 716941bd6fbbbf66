"""Puts the trainer's settings of libraries in force on a node."""

import contextlib
import importlib
import importlib.util
from collections.abc import Iterator
from typing import Any

from rpcloader.payload.library_settings import LIBRARY_SETTINGS, Entries
from rpcloader.payload.variable_paths import MISSING

_wanted: dict[str, Entries] = {}
# For each entry that is in force: its setting, its key, our value, and the value that it replaced.
_replaced: list[tuple[str, Any, object, object]] = []
_suspensions = 0


def is_installed(name: str) -> bool:
    """If not, the dataset can't be using the library, and has no need of the setting."""
    return importlib.util.find_spec(LIBRARY_SETTINGS[name].module.partition(".")[0]) is not None


def receive(name: str, entries: Entries | None) -> None:
    if entries:  # First, as that may import a shipped module, after which all entries are applied.
        importlib.import_module(LIBRARY_SETTINGS[name].module)
    with suspended():
        _wanted[name] = entries or {}


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """For the import of a user's module, which may register again what the trainer has sent.

    Libraries refuse a name that is taken. Afterwards the trainer's values win, as they came later.
    """
    global _suspensions
    _withdraw()
    _suspensions += 1
    try:
        yield
    finally:
        _suspensions -= 1
        if not _suspensions:
            _apply()


def _apply() -> None:
    for name, entries in _wanted.items():
        setting = LIBRARY_SETTINGS[name]
        for key, value in entries.items():
            module = importlib.import_module(setting.module)
            _replaced.append((name, key, value, setting.read(module).get(key, MISSING)))
            setting.write(module, key, value)


def _withdraw() -> None:
    while _replaced:
        name, key, ours, earlier = _replaced.pop()
        setting = LIBRARY_SETTINGS[name]
        module = importlib.import_module(setting.module)
        if setting.read(module).get(key, MISSING) is ours:
            setting.write(module, key, earlier)
        else:
            del _wanted[name][key]  # A constructor or `setup` has set it since, and that stays.
