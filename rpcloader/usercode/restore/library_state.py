"""Puts the trainer's settings of libraries in force on a node."""

import contextlib
import importlib
import importlib.util
from collections.abc import Iterable, Iterator
from typing import Any

from rpcloader.payload.variables import MISSING
from rpcloader.usercode.library_settings import LIBRARY_SETTINGS, Entries

_wanted: dict[str, Entries] = {}
# For each entry that is in force, by its setting and its key: the value that it replaced.
_replaced: dict[tuple[str, Any], object] = {}
_suspensions = 0


def is_installed(name: str) -> bool:
    """Whether the node has the setting's library. If not, the dataset can't need the setting."""
    return importlib.util.find_spec(LIBRARY_SETTINGS[name].module.partition(".")[0]) is not None


def receive(name: str, entries: Entries | None) -> None:
    # The import comes first, as it may import a shipped module, after which all entries are
    # applied.
    if entries:
        importlib.import_module(LIBRARY_SETTINGS[name].module)
    with suspended():
        _wanted[name] = entries or {}


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Withdraws the trainer's settings while a user's module is imported, which may repeat them.

    Libraries refuse a name that is taken, so only the program's configuration stays in force.
    Afterwards the trainer's values win, as they came later.
    """
    global _suspensions
    if not _suspensions:
        _keep_later_changes()
        _withdraw()
        _apply(name for name in _wanted if LIBRARY_SETTINGS[name].is_configuration)
    _suspensions += 1
    try:
        yield
    finally:
        _suspensions -= 1
        if not _suspensions:
            _withdraw()
            _apply(_wanted)


def _apply(names: Iterable[str]) -> None:
    for name in list(names):
        if _wanted[name]:
            setting = LIBRARY_SETTINGS[name]
            module = importlib.import_module(setting.module)
            earlier = dict(setting.read(module))
            for key, value in _wanted[name].items():
                _replaced[name, key] = earlier.get(key, MISSING)
                setting.write(module, key, value)


def _keep_later_changes() -> None:
    """Forgets the trainer's entries that a constructor or `setup` has replaced since."""
    for name in {name for name, _ in _replaced}:
        setting = LIBRARY_SETTINGS[name]
        now = setting.read(importlib.import_module(setting.module))
        for key, ours in list(_wanted[name].items()):
            present = now.get(key, MISSING)
            if not (present is ours or (type(present) is type(ours) is str and present == ours)):
                del _wanted[name][key], _replaced[name, key]


def _withdraw() -> None:
    while _replaced:
        (name, key), earlier = _replaced.popitem()
        setting = LIBRARY_SETTINGS[name]
        setting.write(importlib.import_module(setting.module), key, earlier)
