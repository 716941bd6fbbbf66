"""Nothing is unpickled from a peer that has not proved the key, and the node serves on."""

import os
import pickle
import socket
import threading
from contextlib import contextmanager

import pytest
import torch
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from rpcloader import (
    AuthenticationError,
    NodeUnavailableError,
    RemoteDataLoader,
    RemoteDataset,
    RpcLoaderWarning,
    VersionMismatchError,
    WorkerPool,
)
from rpcloader.net import dialer, handshake, messages, sockets
from rpcloader.net.handshake import PROTOCOL_VERSION, PYTHON_VERSION
from rpcloader.net.keys import load_key
from tests.nodes import dialed, end_warm_starts, receive, send, wait_until
from tests.relay import Relay
from tests.toys import BULKY, Made, Numbers, indices_of


class Tripwire:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def opening(tripwire):
    step = messages.InlinePayload(pickle.dumps(Tripwire(tripwire)), [])
    return messages.OpenReplica(1, 0, [step], 0, False, False, 0)


def assert_serves(address):
    assert indices_of(RemoteDataLoader(Numbers(8, BULKY), 4, workers=address)) == [*range(8)]


def test_the_tripwire_works_for_a_holder_of_the_key(node, tmp_path):
    with dialed(node, "trainer") as connection:
        send(connection, opening(tmp_path / "tripped"))
        receive(connection, messages.OpenFailed)
    assert (tmp_path / "tripped").exists()


@pytest.mark.parametrize("holds", ["no key", "another key", "the node's public key"])
def test_a_client_without_the_key_gets_nothing_unpickled(node, tmp_path, holds):
    with sockets.new_context() as context, context.socket(zmq.DEALER) as client:
        client.linger = 0
        if holds != "no key":
            theirs = load_key(tmp_path / "other" if holds == "another key" else None)
            client.curve_serverkey = theirs.node_public
            client.curve_publickey, client.curve_secretkey = zmq.curve_keypair()
        with sockets.monitor_of(client, zmq.EVENT_DISCONNECTED) as monitor:
            client.connect(f"tcp://{node}")
            hello = handshake.Hello(PROTOCOL_VERSION, PYTHON_VERSION, "trainer", "x", 1 << 20)
            client.send(handshake.encode_greeting(hello))
            client.send(messages.encode_frames([opening(tmp_path / "tripped")])[0])
            assert monitor.poll(30_000)
            client.disable_monitor()
        assert not client.poll(0)
    assert_serves(node)
    assert not (tmp_path / "tripped").exists()


@contextmanager
def pretend_node(key, replies):
    """Answers each frame that gets through the key exchange with `replies(frame)`."""
    stop = threading.Event()
    with sockets.new_context() as context, context.socket(zmq.ROUTER) as router:
        router.linger, router.curve_server, router.curve_secretkey = 0, True, key.node_secret
        port = router.bind_to_random_port("tcp://127.0.0.1")

        def serve():
            while not stop.is_set():
                if router.poll(20):
                    peer, frame = router.recv_multipart()
                    for reply in replies(frame):
                        router.send_multipart([peer, reply])

        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            stop.set()
            thread.join()


def welcome(protocol=PROTOCOL_VERSION, python=PYTHON_VERSION):
    return handshake.encode_greeting(handshake.Welcome(protocol, python, "9", "py", 1, 1, 1 << 30))


def test_a_node_with_another_key_gets_nothing_and_is_named(tmp_path):
    heard = []
    with pretend_node(load_key(tmp_path / "other"), lambda f: heard.append(f) or []) as address:
        with pytest.raises(AuthenticationError, match=f"{address} holds another key"):
            RemoteDataset(address, Numbers)
        assert not heard


def test_a_wrong_key_is_an_error_even_beside_a_good_node(node, tmp_path):
    with (
        pretend_node(load_key(tmp_path / "other"), lambda _: []) as address,
        pytest.raises(AuthenticationError, match=address),
    ):
        RemoteDataset([node, address], Numbers)


@pytest.mark.parametrize(
    ("versions", "named"),
    [
        ({"protocol": 99}, f"protocol 99 and this side protocol {PROTOCOL_VERSION}"),
        ({"python": "3.7"}, f"Python 3.7 .* this side Python {PYTHON_VERSION}"),
    ],
)
def test_another_version_is_refused_before_anything_is_sent(versions, named):
    heard = []
    with pretend_node(load_key(), lambda f: heard.append(f) or [welcome(**versions)]) as address:
        with pytest.raises(VersionMismatchError, match=named):
            RemoteDataset(address, Numbers)
        assert all(map(handshake.is_greeting, heard))


def test_a_node_opens_no_session_for_another_python(launchers, monkeypatch):
    monkeypatch.setattr(dialer, "PYTHON_VERSION", "3.7")
    with pytest.raises(VersionMismatchError), dialed(launchers[0].address, "trainer"):
        pass
    assert not [t for t in launchers[0].status().trainers if t.replicas]


@pytest.mark.filterwarnings("ignore:starting without")
def test_a_node_that_talks_nonsense_is_dropped_and_the_trainer_goes_on(node, caplog):
    def replies(frame):
        return [welcome()] if handshake.is_greeting(frame) else [b"\x93nonsense"]

    with pretend_node(load_key(), replies) as address:
        with WorkerPool([node, address], encrypt=True) as pool:
            assert_serves(pool)
        assert "broke the protocol" in caplog.text
        with (
            WorkerPool(address, encrypt=True, connect_timeout=0.5) as pool,
            pytest.raises(NodeUnavailableError),
        ):
            RemoteDataset(pool, Numbers)


NUMBERS = st.integers(0, 3)
OUT_OF_TURN = st.one_of(
    st.builds(messages.Pull, NUMBERS),
    st.builds(messages.Release, NUMBERS),
    st.builds(messages.Chunk, st.binary(max_size=9)),
    st.builds(messages.Put, NUMBERS, NUMBERS, st.lists(NUMBERS | st.just(1 << 60), max_size=2)),
    st.builds(messages.SubmitAttempt, NUMBERS, NUMBERS, NUMBERS, NUMBERS, *[st.booleans()] * 3),
    st.builds(
        messages.OpenReplica,
        NUMBERS,
        NUMBERS,
        st.lists(NUMBERS),
        NUMBERS,
        *[st.booleans()] * 2,
        NUMBERS,
    ),
    st.builds(messages.CloseDedicatedWorker, NUMBERS, NUMBERS),
    st.builds(messages.CloseReplica, NUMBERS),
    st.builds(messages.AddSteps, NUMBERS, st.lists(NUMBERS), st.booleans()),
    st.builds(messages.Configure, st.booleans()),
)


@settings(max_examples=40)
@given(st.lists(OUT_OF_TURN, max_size=6), st.binary(max_size=20))
def test_malformed_and_misplaced_messages_end_only_their_own_session(launchers, mail, junk):
    with dialed(launchers[0].address, "trainer") as connection:
        send(connection, *mail)
        connection.control.send(b"\xc1" + junk)
        assert receive(connection, messages.Goodbye).reason
    assert launchers[0].process.poll() is None


def test_an_oversized_frame_closes_the_connection(node):
    with dialed(node) as connection:
        connection.control.send(bytes(messages.MAX_NODE_FRAME_BYTES + 1))
        assert connection.monitor.poll(30_000)
    assert_serves(node)


def test_the_data_port_wants_a_fresh_token(launchers):
    launcher = launchers[0]
    with dialed(launcher.address, "trainer") as connection:
        assert connection.data
        for token in (bytes(32), connection.welcome.trainer_token, connection.welcome.node_token):
            with socket.create_connection(("127.0.0.1", launcher.data_port), 30) as stranger:
                stranger.sendall(token)
                assert stranger.recv(64) == b""
    assert_serves(launcher.address)


def test_a_data_port_that_lacks_the_nodes_token_is_not_used(launchers):
    with Relay(launchers[0], data="impostor") as relay, dialed(relay.address) as connection:
        assert connection.data is None and "something else" in connection.data_problem


def test_each_encrypted_connection_has_fresh_keys_for_each_direction(node):
    with dialed(node, encrypt=True) as first, dialed(node, encrypt=True) as second:
        keys = first.data_keys + second.data_keys
        assert first.data and len({keys[start : start + 32] for start in range(0, 128, 32)}) == 4


def test_a_node_that_offers_no_keys_gets_no_data_connection_with_encrypt(node, monkeypatch):
    read_welcome = handshake.read_welcome
    monkeypatch.setattr(
        handshake, "read_welcome", lambda frame: replace(read_welcome(frame), data_keys=b"")
    )
    with dialed(node, encrypt=True) as connection:
        assert connection.data is None


def marked_batches(workers):
    """Their tensors repeat the bytes "TENS", and their text is large."""
    word = int.from_bytes(b"TENS", "little")
    dataset = Made(4, lambda _: (torch.full((BULKY,), word, dtype=torch.int32), "TEXT" * BULKY))
    batches = list(RemoteDataLoader(dataset, 2, workers=workers))
    assert [(bool((x == word).all()), len(text[1])) for x, text in batches] == [
        (True, 4 * BULKY)
    ] * 2


@pytest.mark.parametrize("encrypt", [None, False])
def test_tensor_bytes_cross_even_loopback_in_the_clear_only_on_request(launchers, encrypt):
    with (
        Relay(launchers[0], record=True) as relay,
        WorkerPool(relay.address, encrypt=encrypt, compress=False) as pool,
    ):
        marked_batches(pool)
    assert len(relay.recorded) > 32 * BULKY and b"TEXT" * 9 not in relay.recorded
    assert (b"TENS" * 9 in relay.recorded) == (encrypt is False)


@pytest.mark.parametrize("encrypt", [None, True])
def test_only_the_pools_own_node_is_exempt_from_encryption(node, encrypt):
    with WorkerPool([node, "local:1"], min_nodes=2, encrypt=encrypt) as pool:
        pool.submit(int).result()
        links = pool.connections._io_loop._links.values()
        encrypted = {link.name: bool(link.connection.data_keys) for link in links}
    assert encrypted == {node: True, "local": bool(encrypt)}


@pytest.mark.filterwarnings("error::rpcloader.RpcLoaderWarning")
@pytest.mark.parametrize("data_port", ["relayed", "closed", "impostor"])
def test_with_encrypt_nothing_is_in_the_clear_and_one_port_needs_no_warning(launchers, data_port):
    upload = torch.frombuffer(bytearray(b"TENS" * BULKY), dtype=torch.uint8)
    with (
        Relay(launchers[0], data_port, record=True) as relay,
        WorkerPool(relay.address, encrypt=True) as pool,
    ):
        marked_batches(pool)
        assert pool.submit(torch.sum, upload).result() == upload.sum()
    assert len(relay.recorded) > 32 * BULKY and b"TENS" * 9 not in relay.recorded


def test_one_port_is_enough_with_one_warning(launchers):
    with Relay(launchers[0], data="closed", record=True) as relay:
        with pytest.warns(RpcLoaderWarning, match="data port") as caught:
            marked_batches(relay.address)
        end_warm_starts()
        wait_until(lambda: not [t for t in launchers[0].status().trainers if t.replicas])
    assert len(caught) == 1 and b"TENS" * 9 not in relay.recorded
