"""Checksums that tell whether two processes made the same batch. They guard against accidents."""

import zlib

from rpcloader.wire.codec import Packed


def digest_of(packed: Packed) -> int:
    digest = zlib.crc32(packed.head)
    for buffer in packed.buffers:
        digest = zlib.crc32(buffer.data.data, digest)
    return digest


def extend_chain(chain: int, digest: int) -> int:
    """One number that stands for all the digests so far, in their order."""
    return zlib.crc32(digest.to_bytes(4, "little"), chain)
