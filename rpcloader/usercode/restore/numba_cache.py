"""Gives `@njit(cache=True)` a place for the functions of a module that was sent as source.

numba keeps compiled code beside the module's file, and tells by that file whether the code is
stale. A node may lack the file, or have another version of it.
"""

import hashlib
import os
import tokenize
from collections.abc import Callable
from typing import Any

from rpcloader.errors import RpcLoaderError


def add_locator(sent_text_at: Callable[[str], str | None], caching: Any) -> None:
    """`caching` is the module `numba.core.caching`."""

    class SentSourceLocator(caching.UserWideCacheLocator):  # type: ignore[misc]
        """Uses numba's cache folder of the node's user, and judges by the text that was sent."""

        def get_source_stamp(self) -> bytes:
            return hashlib.sha256(ascii(sent_text_at(self._py_file)).encode()).digest()

        def get_cache_path(self) -> str:
            usual: str = super().get_cache_path()
            chosen = caching.config.CACHE_DIR
            return os.path.join(chosen, os.path.basename(usual)) if chosen else usual

        @classmethod
        def from_function(cls, function: Callable[..., Any], path: str) -> Any:
            if sent_text_at(path) in (None, _text_of(path)):
                return None  # numba's own locators are right for this file.
            locator = cls(function, path)
            try:
                locator.ensure_cache_path()
            except OSError as error:
                raise RpcLoaderError(
                    f"numba can't cache the functions of {path} on this node ({error}). Set "
                    "NUMBA_CACHE_DIR to a writable folder there, or leave out cache=True."
                ) from error
            return locator

    caching.CacheImpl._locator_classes.insert(0, SentSourceLocator)


def _text_of(path: str) -> str | None:
    try:
        with tokenize.open(path) as file:
            return file.read()
    except (OSError, SyntaxError, UnicodeDecodeError):
        return None
