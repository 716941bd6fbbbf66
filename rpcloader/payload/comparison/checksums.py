"""Checksums that tell whether two processes made the same batch. They guard against accidents."""

import math
import zlib

from rpcloader.payload.pickling import Payload, pack_result


def checksum_of(payload: Payload) -> int:
    digest = zlib.crc32(payload.head_without_tokens())
    for buffer in payload.buffers:
        digest = zlib.crc32(buffer.data.data, digest)
    return digest


def checksum_if_possible(value: object, limit_bytes: float = math.inf) -> int | None:
    """None for what can't be pickled within the limit."""
    try:
        return checksum_of(pack_result(value, limit_bytes))
    except Exception:
        return None


def extend_chain(chain: int, digest: int) -> int:
    """One number that stands for all the digests so far, in their order."""
    return zlib.crc32(digest.to_bytes(4, "little"), chain)
