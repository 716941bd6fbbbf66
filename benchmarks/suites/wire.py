"""What encryption, distance and stray values cost, each against the same loader without."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from benchmarks import datasets
from benchmarks.bench import Bench
from benchmarks.consume import WARM_UP_S, measure_throughput
from benchmarks.contenders import Workload, open_rpcloader
from benchmarks.cpu import other_threads_apart, step_lasting
from benchmarks.delay import far_away
from benchmarks.link import End, across_link
from benchmarks.results import RPCLOADER, Row, Table, Target
from benchmarks.servers import Node
from benchmarks.suites.throughput import BULK

WIRE = Table("The wire, samples/s")
BUSY_STEPS_MS = (10, 40)
ROUND_TRIP_S = 0.05
# A batch of 8 of these samples takes 10 ms and holds 256 kB.
QUICK_BATCHES = partial(datasets.Sleepy, 0.01 / 8, floats=8000)


def _row(bench: Bench, label: str, contenders: dict, bound: float, warm_up_s: float) -> Row:
    """Return a row whose target is that the first contender reaches `bound` times the second."""
    measure = partial(measure_throughput, seconds=bench.options.seconds, warm_up_s=warm_up_s)
    rates = bench.compare(contenders, measure)["samples_per_s"]
    return Row(WIRE, label, rates, [Target("at least", bound, list(contenders)[1])])


def encrypted(bench: Bench) -> Iterator[Row]:
    """The bulk workload against encrypt=False, alone and beside a step that is busy in Python."""
    plain = f"{RPCLOADER}, plain"
    contenders = {
        RPCLOADER: open_rpcloader(bench, BULK),
        plain: open_rpcloader(bench, BULK, encrypt=False),
    }
    steps = {f"a busy step of {ms} ms": step_lasting(ms) for ms in BUSY_STEPS_MS}

    def measure(loader: Iterable) -> dict[str, float]:
        rates = {"no step": measure_throughput(loader, bench.options.seconds)["samples_per_s"]}
        for case, step in steps.items():
            with other_threads_apart(bench.cores):
                stepping = (step() or batch for batch in loader)
                rates[case] = measure_throughput(stepping, bench.options.seconds)["samples_per_s"]
        return rates

    for case, rates in bench.compare(contenders, measure).items():
        yield Row(WIRE, f"encrypted: bulk, {case}", rates, [Target("at least", 0.6, plain)])


def far(bench: Bench) -> Iterator[Row]:
    """256 kB batches of 10 ms over a round trip of 50 ms, against no delay."""
    for workers in (1, 4):
        workload = Workload(QUICK_BATCHES, 8, [Node(workers)])
        contenders = {
            RPCLOADER: _open_far_away(bench, workload),
            f"{RPCLOADER}, no delay": open_rpcloader(bench, workload),
        }
        label = f"far: a 50 ms round trip, 256 kB batches of 10 ms, {workers} worker(s)"
        yield _row(bench, label, contenders, 0.85, warm_up_s=1)


@contextmanager
def _open_far_away(bench: Bench, workload: Workload) -> Iterator[Iterable]:
    [launcher] = bench.servers.launchers(workload.nodes)
    with (
        far_away(launcher, ROUND_TRIP_S, bench.cores.data) as relay,
        open_rpcloader(bench, workload, launchers=[relay]) as loader,
    ):
        yield loader


def rising(bench: Bench) -> Iterator[Row]:
    """128 kB batches of 40 ms, within 10 s of a round trip's rise to 300 ms, against no delay."""
    workload = Workload(partial(datasets.Sleepy, 0.04 / 8, floats=4000), 8, [Node(2)])
    [launcher] = bench.servers.launchers(workload.nodes)
    near_for_s, seconds = 3, bench.options.seconds

    def measure(round_trip_s: float) -> dict[str, float]:
        # Each round has a new connection. The timed part ends 10 s after the rise.
        warm_up_s = near_for_s + max(0, 10 - seconds) if round_trip_s else WARM_UP_S
        with (
            far_away(launcher, round_trip_s, bench.cores.data, near_for_s) as relay,
            open_rpcloader(bench, workload, launchers=[relay]) as loader,
        ):
            return measure_throughput(loader, seconds, warm_up_s)

    base = f"{RPCLOADER}, no delay"
    rates = bench.compare({RPCLOADER: nullcontext(0.3), base: nullcontext(0.0)}, measure)
    label = "rising: the round trip rises to 300 ms, 128 kB batches of 40 ms, 2 workers"
    yield Row(WIRE, label, rates["samples_per_s"], [Target("at least", 0.85, base)])


def straylink(bench: Bench) -> list[Row]:
    """Erased or padded photographs over 1 Gbit/s, against compress=False. Needs root."""
    return across_link(bench, "1gbit", _measure_strays)


def _measure_strays(bench: Bench, _: End, data: End) -> list[Row]:
    rows, node = [], Node(host=data.host, namespace=data.namespace)
    for how in datasets.STRAY_VALUES:
        workload = Workload(partial(datasets.with_strays, how), 32, [node])
        contenders = {
            RPCLOADER: open_rpcloader(bench, workload),
            f"{RPCLOADER}, compress=False": open_rpcloader(bench, workload, compress=False),
        }
        rows.append(_row(bench, f"straylink: {how}, over 1 Gbit/s", contenders, 3, warm_up_s=1))
    return rows
