"""Notices when a build is fit only for the rank that made it.

That is so if it has read the rank, or has left something that forks would have in common: memory
that is mapped as shared, or a process.
"""

import contextlib
import os
import resource
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rpcloader.payload.steps import PER_RANK_VARIABLES

_listener: Callable[[], None] | None = None
_Environ: Any = type(os.environ)
_MAPPINGS = Path("/proc/self/maps")


class _WatchedEnviron(_Environ):  # type: ignore[misc]
    """Notices a read of the rank. `getenv`, `copy` and all other reads go through `__getitem__`."""

    def __getitem__(self, name: str) -> Any:
        if name in PER_RANK_VARIABLES:
            notice()
        return super().__getitem__(name)


def notice() -> None:
    global _listener
    listener, _listener = _listener, None
    if listener:
        listener()


@contextlib.contextmanager
def watching(listener: Callable[[], None]) -> Iterator[None]:
    """Calls `listener` at the first sign that the build is fit for one rank only.

    Running a program counts as a sign, because the program may have read the rank unseen.
    """
    global _listener
    _listener, os.environ.__class__ = listener, _WatchedEnviron
    children_before, shared_before = resource.getrusage(resource.RUSAGE_CHILDREN), _shared_memory()
    try:
        yield
    finally:
        has_run_a_program = resource.getrusage(resource.RUSAGE_CHILDREN) != children_before
        if has_run_a_program or _shared_memory() - shared_before:
            notice()
        _listener, os.environ.__class__ = None, _Environ


def _shared_memory() -> set[bytes]:
    """Returns the shared mappings, but no semaphores. Those hold no data, and tqdm makes one."""
    mappings = _MAPPINGS.read_bytes().splitlines()
    return {line for line in mappings if b" rw-s " in line and b"/sem." not in line}


os.register_at_fork(before=notice)
