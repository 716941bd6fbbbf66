"""Nothing that a child process or a trainer sends ends the launcher."""

import contextlib
import gc
import logging
import math
import os
import random
import socket
import warnings

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rpcloader import RemoteDataLoader, RpcLoaderError, WorkerCrashError, WorkerPool
from rpcloader.net import messages
from rpcloader.node.shared import commands
from tests.nodes import Launcher, dialed, receive, send
from tests.toys import BULKY, Made, Numbers, indices_of

# `make soak` runs many more cases.
CASES = [pytest.param(40, id="quick"), pytest.param(1000, id="long", marks=pytest.mark.soak)]
# Most numbers are ordinary, or few messages would get past the first check.
INTEGERS = [*[0, 1, 1, 1, 2, 3] * 6, -1, 1 << 31, (1 << 63) - 1, (1 << 64) - 1, -(1 << 63)]
FLOATS = [*[0.0, 0.5] * 12, -1.0, 1e308, math.inf, math.nan]


@pytest.fixture(scope="module")
def launcher(key_file):
    with Launcher() as launcher:
        yield launcher.warm()
        # These tests expect a traceback for each message that could not be handled, and no other.
        log = launcher.log()
        assert log.count("Traceback") == log.count("can't handle a message"), log
        launcher.forget_log()


def assert_serves(launcher):
    loader = RemoteDataLoader(Numbers(4, BULKY), 2, workers=launcher.address)
    assert indices_of(loader) == [*range(4)] and launcher.status().workers == 2


def made_up(kind, chance):
    """A value of that type, with numbers at the edges of their range."""
    types = msgspec.inspect
    match kind:
        case types.UnionType():
            return made_up(chance.choice(kind.types), chance)
        case types.StructType():
            return kind.cls(*(made_up(field.type, chance) for field in kind.fields))
        case types.ListType() | types.VarTupleType():
            return [made_up(kind.item_type, chance) for _ in range(chance.randrange(3))]
        case types.TupleType():
            return [made_up(each, chance) for each in kind.item_types]
        case types.DictType():
            return {made_up(kind.key_type, chance): made_up(kind.value_type, chance)}
        case types.IntType():
            return chance.choice([n for n in INTEGERS if kind.ge is None or n >= kind.ge])
        case types.LiteralType():
            return chance.choice(kind.values)
    return chance.choice(
        {
            types.FloatType: FLOATS,
            types.BoolType: [False, True],
            types.StrType: ["", "a", "\0\x1b"],
            types.BytesType: [b"", b"junk"],
            types.ByteArrayType: [b"", b"junk"],
            types.NoneType: [None],
        }[type(kind)]
    )


def damaged(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([0, 0, 0, 1, 3])):
        data[chance.randrange(len(data))] = chance.randrange(256)
    return bytes(data)


def framed(body):
    return len(body).to_bytes(4, "little") + body


REPORTS, TO_NODE, TO_TRAINER = map(
    msgspec.inspect.type_info, (commands.Report, messages.ToNode, messages.ToTrainer)
)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.randoms(use_true_random=True), st.binary(max_size=30))
def test_a_decoder_gives_messages_or_a_protocol_error(chance, noise):
    def body(kind, wrap):
        whole = damaged(msgspec.msgpack.encode(wrap(made_up(kind, chance))), chance)
        return chance.choice([whole, whole, whole[:-1], noise, b"\x91" * 5000])

    for kind, decode in (
        (TO_NODE, messages.decode_for_node),
        (TO_TRAINER, messages.decode_for_trainer),
    ):
        with contextlib.suppress(messages.ProtocolError):
            decoded = decode(body(kind, lambda message: [message]))
            assert all(isinstance(each, messages.Message) for each in decoded)
    ours, theirs = socket.socketpair()
    with theirs, contextlib.closing(commands.Channel(ours, commands.REPORTS)) as channel:
        theirs.sendall(framed(body(REPORTS, lambda report: report)))
        with contextlib.suppress(messages.ProtocolError):
            (report,) = channel.receive()
            assert isinstance(report, messages.Message)


def warn_oddly(index):
    for number, (filename, line) in enumerate([("a", None), (None, "12"), ("\udc80", 1 << 70)]):
        warnings.showwarning(f"odd {number}", UserWarning, filename, line)
    for fields in ({"lineno": "12"}, {"levelno": 30.0}, {"pathname": None}, {"funcName": 7}):
        record = logging.makeLogRecord({"msg": "odd record", "levelno": 30} | fields)
        logging.getLogger("odd").handle(record)
    return index


def test_odd_warnings_and_log_records_reach_the_trainer(launcher, caplog):
    with pytest.warns(UserWarning, match="odd") as caught:
        assert list(RemoteDataLoader(Made(1, warn_oddly), None, workers=launcher.address)) == [0]
    assert {"odd 0", "odd 1", "odd 2"} <= {str(each.message) for each in caught}
    assert caplog.text.count("odd record") == 4 and launcher.status().crashes == 0


def own_channel():
    gc.unfreeze()
    channels = (each for each in gc.get_objects() if type(each) is commands.Channel)
    return next(each for each in channels if each.socket.fileno() >= 0)


def send_before_the_result(data):
    os.write(own_channel().socket.fileno(), data)


def send_in_place_of_the_result(encoded):
    """The report has the right attempt's number, and so gets past the first check."""
    channel, forged = own_channel(), commands.REPORTS.decode(encoded)

    def send_forged(reports, descriptors=()):
        del channel.send
        forged.ready.attempt = reports[0].ready.attempt
        channel.send([forged], [os.open(os.devnull, os.O_RDONLY)])

    channel.send = send_forged


def test_a_worker_that_sends_junk_counts_as_crashed(launcher):
    with WorkerPool(launcher.address) as pool, pytest.raises(WorkerCrashError):
        pool.submit(send_before_the_result, framed(b"junk")).result()
    assert "malformed" in launcher.log()
    assert_serves(launcher)


def test_a_report_that_cannot_be_handled_ends_only_its_own_session(launcher):
    ready = messages.Ready(0, messages.HeldResult(b"", 0, []), messages.Timing())
    in_no_region = msgspec.msgpack.encode(commands.Done(ready, region=7))
    with dialed(launcher.address, "trainer") as other, WorkerPool(launcher.address) as pool:
        with pytest.raises(RpcLoaderError, match="could not handle a message"):
            pool.submit(send_in_place_of_the_result, in_no_region).result()
        send(other, messages.AskStatus())
        assert receive(other, messages.Status).workers == 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("cases", CASES)
def test_it_outlives_made_up_reports_from_a_worker(launcher, cases):
    done = msgspec.inspect.type_info(commands.Done)
    for seed in range(cases // 2):
        chance = random.Random(seed)
        if seed % 2:
            call = send_in_place_of_the_result, msgspec.msgpack.encode(made_up(done, chance))
        else:
            body = damaged(msgspec.msgpack.encode(made_up(REPORTS, chance)), chance)
            call = send_before_the_result, framed(body)
        with WorkerPool(launcher.address, connect_timeout=10) as pool:
            with contextlib.suppress(Exception):  # A made-up result can fail in any way.
                pool.submit(*call).result(20)
            assert launcher.process.poll() is None, (seed, launcher.log())
    assert_serves(launcher)


@pytest.mark.parametrize("cases", CASES)
def test_it_outlives_made_up_messages_from_a_trainer(launcher, cases):
    for seed in range(cases):
        chance = random.Random(seed)
        mail = [made_up(TO_NODE, chance) for _ in range(8)]
        with dialed(launcher.address, "trainer", data_port=seed % 2 == 0) as connection:
            send(connection, messages.OpenReplica(1, 0, [], 1, seed % 3 == 0, True, 0))
            receive(connection, messages.Opened)
            for message in mail:
                connection.control.send(damaged(msgspec.msgpack.encode([message]), chance))
            connection.control.send(msgspec.msgpack.encode([messages.Goodbye()]))
            while not any(type(each) is messages.Goodbye for each in replies(connection)):
                pass
        assert launcher.process.poll() is None, (seed, launcher.log())
    assert_serves(launcher)


def replies(connection):
    assert connection.control.poll(30_000), "the launcher does not answer"
    return messages.decode_for_trainer(connection.control.recv())
