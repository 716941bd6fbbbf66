import pytest
from hypothesis import given
from hypothesis import strategies as st

from rpcloader.net import chunk_stream, messages
from rpcloader.net.messages import HeldResult, InlinePayload, Part, ProtocolError
from rpcloader.trainer.io.data_connection import sizes_of

TO_NODE = [
    messages.SubmitAttempt(
        1, 2, 0, InlinePayload(b"head", [bytearray(b"1234")]), True, False, True
    ),
    messages.Put(3, 10, [5, 6]),
    messages.OpenReplica(1, 0, [7], 0, True, False, 5),
]
TO_TRAINER = [
    messages.Ready(
        1, HeldResult(b"head", 4, [Part(8)]), messages.Timing(), messages.StreamReport()
    ),
    messages.Crashed(2, "SIGSEGV", True),
]
SIDES = [(TO_NODE, messages.decode_for_node), (TO_TRAINER, messages.decode_for_trainer)]


@pytest.mark.parametrize(("mail", "decode"), SIDES)
def test_whole_frames_decode_and_every_truncation_is_refused(mail, decode):
    (frame,) = messages.encode_frames(mail)
    assert decode(frame) == mail
    for length in range(len(frame)):
        with pytest.raises(ProtocolError):
            decode(frame[:length])


@given(st.sampled_from(SIDES), st.data())
def test_a_damaged_frame_is_refused_or_is_well_typed(side, data):
    mail, decode = side
    frame = bytearray(messages.encode_frames(mail)[0])
    start = data.draw(st.integers(0, len(frame) - 1))
    frame[start : start + data.draw(st.integers(0, 4))] = data.draw(st.binary(max_size=6))
    try:
        decoded = decode(bytes(frame))
    except ProtocolError as error:
        assert "malformed" in str(error)
    else:
        assert all(isinstance(message, messages.Message) for message in decoded)


@pytest.mark.parametrize(
    "frame",
    [
        b"\xdd\xff\xff\xff\xff",
        b"\x91\x92\xa5Chunk\xc6\xff\xff\xff\xff",
        b"\x91" * 100_000,
        messages.encode_frames([messages.Put(1, -1, [])])[0],
        messages.encode_frames(TO_TRAINER)[0],
    ],
    ids=["huge list", "huge bytes", "endless nesting", "negative size", "wrong direction"],
)
def test_impossible_frames_are_refused(frame):
    with pytest.raises(ProtocolError):
        messages.decode_for_node(frame)


def test_much_mail_is_split_into_frames_in_order():
    mail = [messages.Chunk(bytes([n]) * (1 << 20)) for n in range(20)]
    frames = messages.encode_frames(mail)
    assert max(map(len, frames)) < messages.MAX_FRAME_BYTES // 8
    assert [message for frame in frames for message in messages.decode_for_node(frame)] == mail


@pytest.mark.parametrize(
    "manifest",
    [
        HeldResult(b"abc", 4, []),
        HeldResult(None, 4, [Part(8, (4, 1, 3, 100))]),
        HeldResult(None, 4, [Part(8, (3, 1, 1, 1))]),
    ],
)
def test_sizes_that_contradict_each_other_are_refused(manifest):
    with pytest.raises(ProtocolError):
        sizes_of(manifest, is_pinned=False)


def test_a_chunk_stream_keeps_to_its_window_and_fills_what_was_expected():
    wire, acks, full = [], [], []
    sender, receiver = chunk_stream.ChunkStream(wire.append), chunk_stream.ChunkStream(acks.append)
    data = bytes(range(256)) * (50_000)
    rooms = [bytearray(5), bytearray(0), bytearray(len(data) - 5)]
    receiver.expect(map(memoryview, rooms), lambda: full.append(True))
    sender.write(chunk_stream.split([memoryview(data)]))
    while wire:
        assert len(wire) <= chunk_stream.WINDOW_CHUNKS and not full
        receiver.received(wire.pop(0))
        sender.acknowledged()
    assert full == [True] and b"".join(rooms) == data
    with pytest.raises(ProtocolError):
        receiver.received(messages.Chunk(b"more"))
