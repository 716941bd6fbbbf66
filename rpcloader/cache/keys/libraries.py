"""Tells installed code, which a key knows by name and version, from the user's, which it reads."""

import functools
import os
import sys
import sysconfig
from collections.abc import Mapping
from typing import Any

from rpcloader.version import __version__

_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")
_SCRIPTS = ("__main__", "__mp_main__")


@functools.cache
def installed() -> str:
    """Every package's version, since a library's results depend on those that it calls in turn.

    A folder's time also shows a package that was installed again under the same version.
    """
    found: list[object] = [sys.version, __version__]
    for folder in sys.path:
        if os.path.basename(folder) in _PACKAGE_FOLDERS and os.access(folder, os.R_OK):
            names = sorted(name for name in os.listdir(folder) if name.endswith("-info"))
            found += [os.stat(folder).st_mtime_ns, names]
    return repr(found)


def holds(path: str) -> bool:
    """Whether the file is part of Python or of an installed package."""
    return path.startswith(_STANDARD_LIBRARY) or any(
        f"{os.sep}{name}{os.sep}" in path for name in _PACKAGE_FOLDERS
    )


def owns(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of an installed module."""
    name = namespace.get("__name__")
    if not isinstance(name, str) or name in _SCRIPTS:
        return False
    path = namespace.get("__file__") or next(iter(namespace.get("__path__") or ()), None)
    package = name.partition(".")[0]
    if path is None and package != name and package in sys.modules:
        return owns(vars(sys.modules[package]))  # A part of an extension module.
    if package == "rpcloader":
        return True
    if type(namespace.get("__loader__")).__module__.startswith("rpcloader.usercode."):
        return False  # The trainer has sent this module as source, wherever it lies there.
    return holds(path) if isinstance(path, str) else package in sys.stdlib_module_names
