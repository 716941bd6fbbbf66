"""Tells the user's own code from that of Python and of installed packages.

The user's code is sent to the nodes as source, and a cache key covers all of it. Installed code is
expected on every node, and is known by its name and version.
"""

import os
import site
import sys
import sysconfig
from collections.abc import Mapping
from typing import Any

from rpcloader.introspection.functions import SCRIPT_NAMES

PACKAGE_FOLDERS = ("site-packages", "dist-packages")
# Their classes and functions hold nothing of the user's, and lead on to a great many objects.
_BASE_PACKAGES = {"torch", "numpy", "rpcloader", *sys.stdlib_module_names} - set(SCRIPT_NAMES)


def _installed_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = [paths[name] for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages()]
    return tuple(os.path.join(form, "") for f in folders for form in (f, os.path.realpath(f)))


# Found at import, because the cache asks about paths from inside its wrapper of `os.lstat`.
_INSTALLED_FOLDERS = _installed_folders()


def is_installed_path(path: str) -> bool:
    """Whether the file or folder is part of Python or of an installed package."""
    return path.startswith(_INSTALLED_FOLDERS) or any(
        f"{os.sep}{name}{os.sep}" in path for name in PACKAGE_FOLDERS
    )


def is_installed_module(namespace: Mapping[str, Any]) -> bool:
    """Whether `namespace` holds the globals of an installed module."""
    name = namespace.get("__name__")
    if not isinstance(name, str) or name in SCRIPT_NAMES:
        return False
    path = namespace.get("__file__") or next(iter(namespace.get("__path__") or ()), None)
    package = name.partition(".")[0]
    if path is None and package != name and package in sys.modules:
        return is_installed_module(vars(sys.modules[package]))  # A part of an extension module.
    if package == "rpcloader":
        return True
    if type(namespace.get("__loader__")).__module__.startswith("rpcloader.usercode."):
        return False  # The trainer has sent this module as source, wherever it lies there.
    return is_installed_path(path) if isinstance(path, str) else package in sys.stdlib_module_names


def is_in_base_package(module: str) -> bool:
    """Whether the module belongs to Python, torch, NumPy or rpcloader, which every node has."""
    return module.partition(".")[0] in _BASE_PACKAGES
