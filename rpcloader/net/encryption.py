"""Encrypts one direction of a data connection, with AES-256-GCM.

Both ends know the size of each transfer from the control connection, so nothing on the wire gives
a length. A transfer is cut into records, each its ciphertext and then a tag. A record's key and
nonce follow from its number, which both ends count and neither sends. So a record that is altered,
replayed, reordered or left out fails its tag.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Literal

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

KEY_BYTES = 32
TAG_BYTES = 16
# Part of the wire protocol. Large, because each record costs a new key.
RECORD_BYTES = 32 << 20
_NONCE_BYTES = 12
# Both stay in the processor's cache. The first is larger, as each costs a system call.
_SEND_PIECE_BYTES = 1 << 20
_DECRYPT_PIECE_BYTES = 128 << 10


class AlteredRecord(ConnectionError):
    def __init__(self) -> None:
        super().__init__("bytes on its encrypted data connection were altered on the way")


def ciphers(
    keys: bytes, end: Literal["node", "trainer"]
) -> tuple["Encryptor | None", "Decryptor | None"]:
    """For one end of a connection, from `Welcome.data_keys`. Without keys there are none."""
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
        """A key for each record, since a long run sends more than one GCM key should protect."""
        nonce = next(self._record_numbers).to_bytes(_NONCE_BYTES, "big")
        key = HKDFExpand(SHA256(), KEY_BYTES, nonce).derive(self._key)
        return Cipher(algorithms.AES256(key), modes.GCM(nonce))


class Encryptor(_Direction):
    """The sending end. One transfer must be finished before the next is begun."""

    def __init__(self, key: bytes) -> None:
        super().__init__(key)
        self._scratch = memoryview(b"")

    def encrypt(self, views: Iterable[memoryview]) -> Iterator[memoryview]:
        """Yields the bytes to send for a transfer. Each piece is overwritten by the next."""
        scratch = self._scratch = self._scratch or _scratch(_SEND_PIECE_BYTES)
        for record in _regrouped(views, RECORD_BYTES):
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
        # cryptography refuses to decrypt in place.
        self._scratch = _scratch(_DECRYPT_PIECE_BYTES)

    def decrypt(self, views: Iterable[memoryview]) -> Iterator[list[memoryview]]:
        """Yields room for each record, which the caller fills from the wire before going on.

        `views` can be trusted only once this has ended without raising AlteredRecord.
        """
        for room in rooms_for_records(views):
            yield room
            self.decrypt_record(room)

    def decrypt_record(self, room: list[memoryview]) -> None:
        """In place. `room` has been filled with the next record that came over the wire."""
        *record, tag = room
        scratch, context = self._scratch, self._next_cipher().decryptor()
        for view in itertools.chain.from_iterable(_regrouped(record, _DECRYPT_PIECE_BYTES)):
            view[:] = scratch[: context.update_into(view, scratch)]
        try:
            context.finalize_with_tag(bytes(tag))
        except InvalidTag as error:
            raise AlteredRecord from error


def rooms_for_records(views: Iterable[memoryview]) -> list[list[memoryview]]:
    """For each record of a transfer into `views`, its part of them and then room for its tag."""
    records = _regrouped(views, RECORD_BYTES)
    return [[*record, memoryview(bytearray(TAG_BYTES))] for record in records]


def _scratch(size: int) -> memoryview:
    """With one block to spare, which `update_into` asks for and which a tag fills."""
    return memoryview(bytearray(size + TAG_BYTES))


def _regrouped(views: Iterable[memoryview], size: int) -> Iterator[list[memoryview]]:
    """The same bytes in groups of `size`, but for the last. No group or view is empty."""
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
