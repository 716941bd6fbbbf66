"""The installed packages, which a key knows by their versions and not by their code."""

import functools
import os
import sys

from rpcloader.introspection.ownership import PACKAGE_FOLDERS
from rpcloader.version import __version__


@functools.cache
def installed() -> str:
    """Describes every installed package, since a library's results depend on those that it calls.

    A folder's time also shows a package that was installed again under the same version.
    """
    found: list[object] = [sys.version, __version__]
    for folder in sys.path:
        if os.path.basename(folder) in PACKAGE_FOLDERS and os.access(folder, os.R_OK):
            names = sorted(name for name in os.listdir(folder) if name.endswith("-info"))
            found += [os.stat(folder).st_mtime_ns, names]
    return repr(found)
