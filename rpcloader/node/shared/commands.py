"""Messages between the supervisor and its processes, and the Unix socket that carries them."""

import array
import os
import signal
import socket
from collections import deque
from collections.abc import Sequence
from typing import Generic, TypeVar

import msgspec

from rpcloader.net.messages import (
    MALFORMED,
    Description,
    Failure,
    FastPaths,
    InlinePayload,
    Message,
    Output,
    ProtocolError,
    Ready,
    Record,
    Warned,
)

# This signal makes a process write its Python stack. It is harmless to a process that has no
# handler yet, and no terminal sends it to ours, which have process groups of their own.
STACK_SIGNAL = signal.SIGWINCH
_LENGTH_BYTES = 4
_READ_BYTES = 96 << 10
_FD_SPACE = socket.CMSG_SPACE(16 * array.array("i").itemsize)


class UploadedPayload(Record, tag=True):
    """An upload. It comes with the descriptor of a file of the head and then the buffers."""

    head_size: int
    sizes: list[int]


# Supervisor to process


class Fork(Message):
    """Has the process fork. It comes with the descriptors of the child's channel and lifeline."""

    child: int
    # The number of the trainer's session that the child works for.
    session: int


class Attach(Message):
    """Gives a process its trainer's settings. It comes with the file to write its stack to."""

    log_levels: dict[str, int] | None
    # Whether other ranks would use this build, unless it reads the rank.
    is_shared: bool
    has_fast_paths: bool


class ApplyStep(Message):
    step: InlinePayload | UploadedPayload


class Describe(Message):
    """Asks a template whether its steps worked and, after the last one, to describe its dataset."""

    is_complete: bool


class BecomeWorker(Message):
    """Makes the process a worker. `worker` is its index, or None for a dedicated one."""

    worker: int | None
    workers: int
    max_message_bytes: int
    # The worker's seed is derived from the replica's seed and its count of earlier workers.
    seed: tuple[int, int]
    fast_paths: FastPaths


class RunAttempt(Message):
    attempt: int
    request: InlinePayload | UploadedPayload
    may_inline: bool
    compress: bool
    # The number of one of this worker's regions that is free again, or 0.
    region: int
    # A divided batch comes with the descriptor of its SampleBoard. A helper only loads samples.
    is_divided: bool = False
    helps: bool = False


class DropRegion(Message):
    region: int


# Process to supervisor


class Started(Message):
    pid: int


class Booted(Message):
    libraries: dict[str, str]


class Exited(Message):
    """One of the sender's children ended, or could not be forked (`status` is then None)."""

    child: int
    status: int | None


class ReadRank(Message):
    """The build that is under way has read the rank."""


class StepsApplied(Message):
    outcome: Description | None
    failure: Failure | None


class Done(Message):
    """A worker has finished an attempt."""

    ready: Ready
    # How many samples this worker loaded itself.
    loaded: int = 0
    # These say where a held result lies. A new region comes with its descriptor.
    region: int = 0
    region_is_new: bool = False
    region_bytes: int = 0
    head_offset: int = 0
    part_offsets: list[int] = msgspec.field(default_factory=list)


Command = Fork | Attach | ApplyStep | Describe | BecomeWorker | RunAttempt | DropRegion
Report = Started | Booted | Exited | ReadRank | StepsApplied | Done | Warned | Output
COMMANDS: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)
REPORTS: msgspec.msgpack.Decoder[Report] = msgspec.msgpack.Decoder(Report)

_encode = msgspec.msgpack.Encoder().encode
Incoming = TypeVar("Incoming")


class Channel(Generic[Incoming]):
    """Length-prefixed messages and descriptors, over a blocking or a non-blocking socket."""

    def __init__(self, end: socket.socket, decoder: msgspec.msgpack.Decoder[Incoming]) -> None:
        self.socket = end
        self._decode = decoder.decode
        self._received = bytearray()
        self._descriptors: deque[int] = deque()
        self._unsent: deque[tuple[bytes, Sequence[int]]] = deque()

    @property
    def backlogged(self) -> bool:
        return bool(self._unsent)

    def send(self, messages: Sequence[Message], descriptors: Sequence[int] = ()) -> None:
        self.queue(messages, descriptors)
        self.flush()

    def queue(self, messages: Sequence[Message], descriptors: Sequence[int] = ()) -> None:
        """Takes ownership of `descriptors`."""
        bodies = map(_encode, messages)
        data = b"".join([len(body).to_bytes(_LENGTH_BYTES, "little") + body for body in bodies])
        self._unsent.append((data, descriptors))

    def flush(self) -> None:
        while self._unsent:
            data, descriptors = self._unsent[0]
            try:
                if descriptors:
                    sent = socket.send_fds(self.socket, [data], descriptors)
                else:
                    sent = self.socket.send(data)
            except BlockingIOError:
                return
            except ConnectionError:
                sent = len(data)  # The peer is gone, which the next read reports.
            for descriptor in descriptors:
                os.close(descriptor)
            if sent < len(data):
                self._unsent[0] = (data[sent:], ())
            else:
                self._unsent.popleft()

    def receive(self) -> list[Incoming]:
        """Reads once, and returns the messages that are now complete.

        Raises EOFError once the peer is gone. Raises ProtocolError for a malformed message, after
        which the channel can't be used.
        """
        try:
            data, ancillary, _, _ = self.socket.recvmsg(_READ_BYTES, _FD_SPACE)
        except ConnectionError as error:
            raise EOFError from error
        if not data:
            raise EOFError
        for _, _, payload in ancillary:
            for descriptor in array.array("i", payload):
                os.set_inheritable(descriptor, False)
                self._descriptors.append(descriptor)
        received = self._received
        received += data
        messages = []
        while len(received) >= _LENGTH_BYTES:
            end = _LENGTH_BYTES + int.from_bytes(received[:_LENGTH_BYTES], "little")
            if len(received) < end:
                break
            try:
                messages.append(self._decode(received[_LENGTH_BYTES:end]))
            except MALFORMED as error:
                raise ProtocolError(f"malformed message: {error}") from error
            del received[:end]
        return messages

    @property
    def has_descriptor(self) -> bool:
        """Whether a descriptor has arrived. The kernel drops one if we have too many open."""
        return bool(self._descriptors)

    def take_descriptor(self) -> int:
        return self._descriptors.popleft()

    def close(self) -> None:
        self.socket.close()
        for descriptor in (*self._descriptors, *(fd for _, fds in self._unsent for fd in fds)):
            os.close(descriptor)
        self._descriptors.clear()
        self._unsent.clear()
