"""Encrypts one direction of a data connection, with AES-256-GCM.

Both ends know the size of each transfer from the control connection, so nothing on the wire gives
a length. A transfer is cut into records, each its ciphertext and then a tag. A record's key and
nonce follow from its number, which both ends count and neither sends. So a record that is altered,
replayed, reordered or left out fails its tag.
"""

import itertools
import mmap
from collections.abc import Iterable, Iterator
from typing import Literal

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

KEY_BYTES = 32
TAG_BYTES = 16
# This size is part of the wire protocol. Smaller records would be slower, as each costs a new key
# and a wait for the GIL. Larger ones would take more memory outside the receiver's budget.
RECORD_BYTES = 8 << 20
_NONCE_BYTES = 12
# An encrypted piece of this size stays in the processor's cache until it has been sent.
_SEND_PIECE_BYTES = 1 << 20


class AlteredRecord(ConnectionError):
    def __init__(self) -> None:
        super().__init__("bytes on its encrypted data connection were altered on the way")


def ciphers(
    keys: bytes, end: Literal["node", "trainer"]
) -> tuple["Encryptor | None", "Decryptor | None"]:
    """Returns one end's ciphers for `Welcome.data_keys`, or two Nones if there are no keys."""
    if not keys:
        return None, None
    to_trainer, to_node = keys[:KEY_BYTES], keys[KEY_BYTES:]
    if end == "node":
        return Encryptor(to_trainer), Decryptor(to_node)
    return Encryptor(to_node), Decryptor(to_trainer)


class _Direction:
    def __init__(self, key: bytes) -> None:
        self._key, self._record_numbers = key, itertools.count()

    def _next_cipher(self) -> Cipher[modes.GCM]:
        """Derives a key for each record, as a long run sends more than one GCM key may protect."""
        nonce = next(self._record_numbers).to_bytes(_NONCE_BYTES, "big")
        key = HKDFExpand(SHA256(), KEY_BYTES, nonce).derive(self._key)
        return Cipher(algorithms.AES256(key), modes.GCM(nonce))


class Encryptor(_Direction):
    """The sending end. One transfer must be finished before the next is begun."""

    def __init__(self, key: bytes) -> None:
        super().__init__(key)
        self._scratch = _room(_SEND_PIECE_BYTES + TAG_BYTES)

    def encrypt(self, views: Iterable[memoryview]) -> Iterator[memoryview]:
        """Yields the bytes to send for a transfer. Each piece is overwritten by the next."""
        scratch = self._scratch
        for record in records_of(views):
            context, used = self._next_cipher().encryptor(), 0
            for piece in _regrouped(record, _SEND_PIECE_BYTES):
                if used:
                    yield scratch[:used]
                    used = 0
                for view in piece:
                    used += context.update_into(view, scratch[used:])
            context.finalize()
            scratch[used : used + TAG_BYTES] = context.tag
            yield scratch[: used + TAG_BYTES]


class Decryptor(_Direction):
    """The receiving end. One transfer must be finished before the next is begun."""

    def __init__(self, key: bytes) -> None:
        super().__init__(key)
        self._scratch = record_room()
        # cryptography refuses to decrypt in place, so `decrypt` has each record received here.
        self._received = record_room()

    def decrypt(self, views: Iterable[memoryview]) -> Iterator[memoryview]:
        """Yields a buffer for each record, which the caller fills from the wire before going on.

        `views` can be trusted only once the generator has ended without raising AlteredRecord.
        """
        for record in records_of(views):
            sealed = self._received[: wire_size(record)]
            yield sealed
            self.decrypt_record(sealed, record)

    def decrypt_record(self, sealed: memoryview, record: list[memoryview]) -> None:
        """Fills `record` from `sealed`, the next record that came over the wire.

        Each sizeable call into cryptography gives up the GIL, and a training step that is busy in
        Python then keeps it for 5 ms. So the record's largest view is decrypted in one call,
        straight into place. All views before it share one more call, and so do all after it.
        """
        context, start = self._next_cipher().decryptor(), 0
        largest = max(range(len(record)), key=lambda index: len(record[index]))
        for views in filter(None, (record[:largest], [record[largest]], record[largest + 1 :])):
            end = start + sum(map(len, views))
            if len(views) == 1:
                context.update_into(sealed[start:end], views[0])
            else:
                context.update_into(sealed[start:end], self._scratch)
                _scatter(self._scratch, views)
            start = end
        try:
            context.finalize_with_tag(bytes(sealed[start:]))
        except InvalidTag as error:
            raise AlteredRecord from error


def records_of(views: Iterable[memoryview]) -> Iterator[list[memoryview]]:
    """Yields, for each record of a transfer, the parts of `views` that it covers."""
    return _regrouped(views, RECORD_BYTES)


def wire_size(record: list[memoryview]) -> int:
    return sum(map(len, record)) + TAG_BYTES


def record_room() -> memoryview:
    """Returns a buffer that can hold any record as it comes over the wire."""
    return _room(RECORD_BYTES + TAG_BYTES)


def _room(size: int) -> memoryview:
    """Returns a mapping, which unlike a bytearray takes memory only where it is written to."""
    return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))


def _scatter(source: memoryview, views: list[memoryview]) -> None:
    for view in views:
        view[:], source = source[: len(view)], source[len(view) :]


def _regrouped(views: Iterable[memoryview], size: int) -> Iterator[list[memoryview]]:
    """Yields the bytes in groups of `size`, the last perhaps shorter. No group or view is empty."""
    group: list[memoryview] = []
    room = size
    for view in views:
        while len(view) >= room:
            yield [*group, view[:room]]
            view, group, room = view[room:], [], size
        if len(view):
            group.append(view)
            room -= len(view)
    if group:
        yield group
