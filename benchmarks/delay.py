"""A far link on loopback: a relay that holds every byte back, for kernels without netem.

It ends TCP on both sides, so unlike a real link it has no congestion window to open.
"""

import asyncio
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from benchmarks.processes import read_ready_line, run_module

if TYPE_CHECKING:  # The relay's own process needs no torch.
    from benchmarks.servers import Server

# The relay has another loopback address, so that it can use the same port numbers as the node.
NEAR_HOST, FAR_HOST = "127.0.0.2", "127.0.0.1"
READ_BYTES = 1 << 20


@contextmanager
def far_away(
    launcher: "Server", round_trip_s: float, cores: Sequence[int], near_for_s: float = 0
) -> Iterator["Server"]:
    """Yield the same launcher, at an address from which a round trip takes `round_trip_s`.

    The delay sets in only once a connection is `near_for_s` old.
    """
    port = launcher.address.rpartition(":")[2]
    arguments = [__name__, round_trip_s / 2, near_for_s, port, launcher.data_port]
    with run_module(arguments, cores) as relay:
        read_ready_line(relay, "(ready)")
        yield replace(launcher, address=f"{NEAR_HOST}:{port}")


async def _copy(
    delay_s: float, from_time: float, source: asyncio.StreamReader, sink: asyncio.StreamWriter
) -> None:
    later = asyncio.get_running_loop().call_later
    with suppress(ConnectionError):  # The other side learns of it from the close below.
        while data := await source.read(READ_BYTES):
            wait_s = delay_s if time.monotonic() >= from_time else 0
            later(wait_s, lambda data=data: sink.is_closing() or sink.write(data))
    await asyncio.sleep(delay_s)
    sink.close()


async def _join(
    delay_s: float,
    near_for_s: float,
    port: int,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    far_reader, far_writer = await asyncio.open_connection(FAR_HOST, port, limit=READ_BYTES)
    copy = partial(_copy, delay_s, time.monotonic() + near_for_s)
    await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))


async def _serve(delay_s: float, near_for_s: float, ports: Sequence[int]) -> None:
    servers = [
        await asyncio.start_server(partial(_join, delay_s, near_for_s, port), NEAR_HOST, port)
        for port in ports
    ]
    print("ready", flush=True)
    await asyncio.gather(*(server.serve_forever() for server in servers))


if __name__ == "__main__":
    asyncio.run(
        _serve(float(sys.argv[1]), float(sys.argv[2]), [int(port) for port in sys.argv[3:]])
    )
