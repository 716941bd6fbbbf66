"""Whatever happens to an encrypted data connection, the batches are the right ones."""

import pytest
import torch

from rpcloader import RemoteDataLoader, WorkerPool
from rpcloader.net.encryption import RECORD_BYTES, TAG_BYTES
from rpcloader.net.handshake import TOKEN_BYTES
from tests.nodes import wait_until
from tests.relay import Relay
from tests.toys import BULKY, Made, assert_same

# Of one batch or one request, each a tensor of BULKY floats.
WIRE_BYTES = 4 * BULKY + TAG_BYTES
FAULTS = {
    "altered": lambda first, second: first + second[:99] + bytes([second[99] ^ 1]) + second[100:],
    "replayed": lambda first, second: first + first,
    "reordered": lambda first, second: second + first,
}


class Once:
    """Applies `fault` to the first two records after the token, and passes all else."""

    def __init__(self, fault):
        self._fault, self._token_left, self._held = fault, TOKEN_BYTES, b""

    def __call__(self, data):
        if not self._fault:
            return data
        token, data = data[: self._token_left], data[self._token_left :]
        self._token_left -= len(token)
        held = self._held = self._held + data
        if len(held) < 2 * WIRE_BYTES:
            return token
        fault, self._fault = self._fault, None
        changed = fault(held[:WIRE_BYTES], held[WIRE_BYTES : 2 * WIRE_BYTES])
        return token + changed + held[2 * WIRE_BYTES :]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("direction", ["to trainer", "to node"])
def test_a_record_that_was_tampered_with_ends_the_link_and_the_batch_is_made_again(
    launchers, direction, fault, caplog
):
    # As each index is a large tensor, requests take the data connection as batches do.
    indices = [torch.full((BULKY,), float(number)) for number in range(8)]
    earlier_log = launchers[0].log()
    with Relay(launchers[0]) as relay:
        relay.rewrite[direction] = Once(FAULTS[fault])
        with WorkerPool(relay.address, compress=False) as pool:
            loader = RemoteDataLoader(Made(8, torch.neg), None, sampler=indices, workers=pool)
            assert_same(list(loader), [-index for index in indices])
    log = caplog.text if direction == "to trainer" else launchers[0].log()[len(earlier_log) :]
    assert "altered on the way" in log and f"lost {relay.address}" in caplog.text


def test_a_transfer_of_several_records_goes_both_ways(node):
    large = torch.arange(RECORD_BYTES // 4 + 1000, dtype=torch.int32)
    with WorkerPool(node) as pool:
        sent = [torch.ones(3), large, torch.empty(0), torch.ones(5)]
        assert all(map(torch.equal, pool.submit(list, sent).result(), sent))


def test_an_idle_encrypted_connection_is_kept_open(launchers, caplog):
    with (
        Relay(launchers[0]) as relay,
        WorkerPool(relay.address, node_timeout=2) as pool,
    ):
        pool.submit(int).result()
        echoes = []
        relay.rewrite["to trainer"] = lambda data: echoes.append(data) or data
        wait_until(lambda: echoes)
        assert_same(pool.submit(torch.ones, BULKY).result(), torch.ones(BULKY))
    assert len(echoes[0]) == 1 + TAG_BYTES and "lost" not in caplog.text
