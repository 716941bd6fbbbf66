"""Describes a process's files and packages, to explain why its samples differ from another's."""

import os
import sys
import zlib
from collections.abc import Iterable
from types import ModuleType

import numpy as np
import torch

from rpcloader.introspection.object_graph import is_a
from rpcloader.introspection.ownership import is_installed_path
from rpcloader.system.text import without_build

_MAX_FILES = 64
_COMPARED_BYTES = 1 << 20
_NO_DATA = ("/proc/", "/sys/", "/dev/")
_CODE = (".py", ".pyc", ".so")


def watch_opened_files() -> list[str]:
    """Returns a list that grows by each file that Python code opens, until this process ends."""
    opened: list[str] = []

    def note(event: str, arguments: tuple[object, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str | os.PathLike):
            path = os.path.abspath(os.fsdecode(arguments[0]))
            if path.isprintable() and not (path.startswith(_NO_DATA) or path.endswith(_CODE)):
                opened.append(path)

    sys.addaudithook(note)
    return opened


def checksums_of_files(paths: Iterable[str]) -> dict[str, int | None]:
    return {path: _checksum_of_file(path) for path in list(dict.fromkeys(paths))[:_MAX_FILES]}


def _checksum_of_file(path: str) -> int | None:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return None
    with open(path, "rb") as file:
        return 1 + zlib.crc32(file.read(_COMPARED_BYTES)) + os.fstat(file.fileno()).st_size


def installed_packages() -> dict[str, str]:
    """Returns each imported package's version, or its first file's checksum if it has none."""
    versions = {}
    for name, module in list(sys.modules.items()):
        if "." in name or name in sys.stdlib_module_names or not is_a(module, ModuleType):
            continue
        variables = object.__getattribute__(module, "__dict__")  # getattr would load a lazy module.
        version, path = variables.get("__version__"), str(variables.get("__file__"))
        if is_a(version, str):
            versions[name] = without_build(str(version))
        elif is_installed_path(path) and path.endswith(".py"):
            versions[name] = f"with the checksum {_checksum_of_file(path) or 0:x}"
    return versions


def library_versions() -> dict[str, str]:
    return {"torch": str(torch.__version__), "numpy": np.__version__}
