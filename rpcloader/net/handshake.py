"""The first frame in each direction of a control connection.

It is JSON, and `protocol` and `python` keep their meaning in every version, so that any two
releases can tell each other apart before anything else is parsed.
"""

import sys
from typing import Literal

import msgspec

PROTOCOL_VERSION = 5
PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
TOKEN_BYTES = 32


class Versions(msgspec.Struct):
    protocol: int
    python: str


class Hello(Versions):
    role: Literal["trainer", "observer"]
    name: str = ""
    max_message_bytes: int = 0
    # The node drops a peer that is silent for this long. With 0 it never does.
    timeout_s: float = 0.0
    # Whether the data connection is to be encrypted.
    encrypt: bool = False


class Welcome(Versions):
    """The node's answer to Hello. The tokens are for the data connection."""

    version: str
    executable: str
    workers: int
    data_port: int
    max_message_bytes: int
    trainer_token: bytes = b""
    node_token: bytes = b""
    # Fresh keys for the data connection, one for each direction, or none if it is not encrypted.
    data_keys: bytes = b""


def is_greeting(frame: bytes) -> bool:
    return frame.startswith(b"{")


def encode_greeting(greeting: Versions) -> bytes:
    return msgspec.json.encode(greeting)


def read_versions(frame: bytes) -> Versions:
    return msgspec.json.decode(frame, type=Versions)


def read_hello(frame: bytes) -> Hello:
    return msgspec.json.decode(frame, type=Hello)


def read_welcome(frame: bytes) -> Welcome:
    return msgspec.json.decode(frame, type=Welcome)
