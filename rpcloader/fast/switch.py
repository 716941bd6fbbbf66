"""Says whether a fast path may run, and switches off one that differs from its library."""

import contextlib
import logging
from collections.abc import Iterator

from rpcloader.cache import recording

logger = logging.getLogger(__name__)

_switched_off: set[str] = set()
_is_suspended = False


def is_on(path: str) -> bool:
    # A cached function's reads are being counted, and ours would look like inputs of its own.
    return not (_is_suspended or path in _switched_off or recording.is_under_way())


def switch_off(path: str, difference: str) -> None:
    if path not in _switched_off:
        _switched_off.add(path)
        logger.warning(
            "the fast path for %s is switched off, as %s. The library's own code runs instead.",
            path,
            difference,
        )


@contextlib.contextmanager
def off_on_error(path: str) -> Iterator[None]:
    """Switches the path off if installing or proving it raises.

    The paths use their libraries' private names, which a new version may have changed.
    """
    try:
        yield
    except Exception as error:
        switch_off(path, f"it does not fit the installed library ({error!r})")


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Has every library run as it is written, in all threads, for the checks between machines."""
    global _is_suspended
    before, _is_suspended = _is_suspended, True
    try:
        yield
    finally:
        _is_suspended = before
