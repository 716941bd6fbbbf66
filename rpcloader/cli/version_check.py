"""Compares a node's versions with this machine's, without importing the libraries."""

import functools
from importlib import metadata

from rpcloader.net.handshake import PYTHON_VERSION, Welcome
from rpcloader.version import __version__


def python_problem(welcome: Welcome) -> str:
    """Why a trainer here would refuse this node, if it would."""
    if welcome.python == PYTHON_VERSION:
        return ""
    return (
        f"it runs Python {welcome.python} ({welcome.executable}) and this side {PYTHON_VERSION}. "
        f"Start the launcher with Python {PYTHON_VERSION}, or the trainer with {welcome.python}."
    )


def library_warning(welcome: Welcome, libraries: dict[str, str]) -> str:
    """Differences that a trainer puts up with."""
    differences = []
    for name, theirs in {"rpcloader": welcome.version, **libraries}.items():
        ours = _own_version(name) or theirs
        # The part after + names the build, and CPU nodes may well have another.
        if ours.partition("+")[0] != theirs.partition("+")[0]:
            differences.append(f"{name} {theirs} (here {ours})")
    if not differences:
        return ""
    return (
        f"it has {' and '.join(differences)}, so batches may differ from local ones; install the "
        "same versions on both"
    )


@functools.cache
def _own_version(name: str) -> str | None:
    if name == "rpcloader":
        return __version__
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
