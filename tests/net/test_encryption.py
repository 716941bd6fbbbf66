import itertools
import random
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand
from hypothesis import given, settings
from hypothesis import strategies as st

from rpcloader.net import encryption
from rpcloader.net.encryption import TAG_BYTES, AlteredRecord, ciphers

KEYS = bytes(range(64))
RECORD_BYTES = 100
WIRE_BYTES = RECORD_BYTES + TAG_BYTES


@pytest.fixture(autouse=True)
def small_records(monkeypatch):
    monkeypatch.setattr(encryption, "RECORD_BYTES", RECORD_BYTES)
    monkeypatch.setattr(encryption, "_SEND_PIECE_BYTES", 25)


def cut(data, places=()):
    edges = [0, *sorted(min(place, len(data)) for place in places), len(data)]
    return [memoryview(data)[start:end] for start, end in itertools.pairwise(edges)]


def encrypted(encryptor, data, places=()):
    return b"".join(map(bytes, encryptor.encrypt(cut(data, places))))


def decrypted(decryptor, wire, size, places=()):
    data = bytearray(size)
    for room in decryptor.decrypt(cut(data, places)):
        room[:], wire = wire[: len(room)], wire[len(room) :]
    assert not wire
    return data


PLACES = st.lists(st.integers(0, 300), max_size=4)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from([0, 1, 25, 99, 100, 101, 300]), PLACES, PLACES)))
def test_transfers_arrive_however_each_end_divides_its_memory(transfers):
    encryptor, decryptor = ciphers(KEYS, "trainer")[0], ciphers(KEYS, "node")[1]
    for size, senders_places, receivers_places in transfers:
        data = random.Random(size).randbytes(size)
        wire = encrypted(encryptor, data, senders_places)
        assert decrypted(decryptor, wire, size, receivers_places) == data


@pytest.mark.parametrize(
    ("places", "expected"), [((), [100]), ((98,), [98, 2]), ((1, 2, 3, 90, 95), [3, 87, 10])]
)
def test_the_number_of_calls_grows_neither_with_a_records_size_nor_with_its_views(places, expected):
    decryptor, sizes = ciphers(KEYS, "trainer")[1], []
    context = decryptor._next_cipher().decryptor()
    counting = SimpleNamespace(
        update_into=lambda data, room: sizes.append(context.update_into(data, room)),
        finalize_with_tag=context.finalize_with_tag,
    )
    decryptor._next_cipher = lambda: SimpleNamespace(decryptor=lambda: counting)
    data = bytes(range(100))
    assert decrypted(decryptor, encrypted(ciphers(KEYS, "node")[0], data), 100, places) == data
    assert sizes == expected


def test_records_are_as_the_protocol_page_says():
    data, expected = random.Random(0).randbytes(150), b""
    for number, record in enumerate([data[:RECORD_BYTES], data[RECORD_BYTES:]]):
        nonce = number.to_bytes(12, "big")
        key = HKDFExpand(SHA256(), 32, nonce).derive(KEYS[:32])
        expected += AESGCM(key).encrypt(nonce, record, None)
    assert encrypted(ciphers(KEYS, "node")[0], data) == expected


def test_a_change_to_any_byte_is_noticed():
    wire = encrypted(ciphers(KEYS, "node")[0], bytes(150))
    for place in range(len(wire)):
        altered = bytearray(wire)
        altered[place] ^= 1
        with pytest.raises(AlteredRecord):
            decrypted(ciphers(KEYS, "trainer")[1], altered, 150)


@pytest.mark.parametrize("order", [(0, 0), (1, 0), (0, 2)], ids=["replayed", "swapped", "left out"])
def test_records_out_of_turn_are_noticed(order):
    wire = encrypted(ciphers(KEYS, "node")[0], bytes(3 * RECORD_BYTES))
    wire = b"".join(wire[number * WIRE_BYTES :][:WIRE_BYTES] for number in order)
    with pytest.raises(AlteredRecord):
        decrypted(ciphers(KEYS, "trainer")[1], wire, 2 * RECORD_BYTES)


def test_a_record_sent_back_to_its_sender_is_noticed():
    encryptor, decryptor = ciphers(KEYS, "node")
    with pytest.raises(AlteredRecord):
        decrypted(decryptor, encrypted(encryptor, b"data"), 4)
