"""The jpeg, bulk and tiny workloads against tf.data service."""

from functools import partial
from importlib.util import find_spec

from benchmarks import datasets, files
from benchmarks.bench import Bench, Skipped
from benchmarks.consume import measure_throughput
from benchmarks.contenders import Workload, open_rpcloader
from benchmarks.link import without_network
from benchmarks.results import RPCLOADER, Row, Table, Target
from benchmarks.servers import NO_CACHE
from benchmarks.suites.throughput import BULK, TINY

TFDATA = "tf.data"
AGAINST_TFDATA = Table("Against tf.data service, samples/s", (RPCLOADER, TFDATA))


def tfdata(bench: Bench) -> list[Row]:
    """jpeg, bulk and tiny against tf.data service. Needs root, and the `tfdata` extra."""
    if not find_spec("tensorflow"):
        raise Skipped("it needs TensorFlow: pip install '.[tfdata]'")
    return without_network(bench, _measure)


def _measure(bench: Bench) -> list[Row]:
    from benchmarks import tfdata as peer

    root = str(files.photos(bench.folder))
    cases = {
        "jpeg": (
            Workload(partial(datasets.jpegs, root), 32, [NO_CACHE]),
            partial(peer.jpegs, root),
        ),
        "bulk": (BULK, peer.noise),
        "tiny": (TINY, peer.tiny),
    }
    measure = partial(measure_throughput, seconds=bench.options.seconds, warm_up_s=1)
    target, rows = Target("at least", 1, TFDATA, within_noise=True), []
    for name, (workload, samples) in cases.items():
        contenders = {
            RPCLOADER: open_rpcloader(bench, workload),
            TFDATA: peer.open_tfdata(samples, workload.batch_size, bench.cores.data),
        }
        rates = bench.compare(contenders, measure)["samples_per_s"]
        rows.append(Row(AGAINST_TFDATA, f"tfdata: {name}", rates, [target]))
    return rows
