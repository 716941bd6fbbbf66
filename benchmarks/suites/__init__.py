"""The registry, in running order.

A benchmark is a function that takes a `Bench` and returns or yields `Row`s, with a one-line
docstring for `--help`. To add one, write it in a file here and list it below.
"""

from benchmarks.suites import (
    builds,
    busy,
    cache,
    coding,
    compute,
    cores,
    flat,
    gpu,
    idle,
    kill,
    latency,
    links,
    real,
    scheduler,
    slowstream,
    tfdata,
    throughput,
    transport,
    wide,
    wire,
)

_REAL = (
    real.imagefolder,
    real.peers,
    real.evaluation,
    real.v2,
    real.timm,
    real.webdataset,
    real.huggingface,
    real.video,
    real.tenfold,
    real.once,
)
_WIDE = (wide.shorttext, wide.longtext, wide.shortaudio, wide.longaudio)

# Names on the command line that stand for several benchmarks.
GROUPS = {"real": [run.__name__ for run in _REAL], "wide": [run.__name__ for run in _WIDE]}

BENCHMARKS = {
    run.__name__: run
    for run in (
        *_REAL,
        *_WIDE,
        throughput.bulk,
        throughput.bulk128,
        throughput.tiny,
        throughput.arrays,
        tfdata.tfdata,
        links.gigabit,
        links.slowlink,
        throughput.many,
        throughput.uneven,
        cores.short,
        cores.storage,
        cache.cachevolume,
        builds.ranks,
        builds.changed,
        builds.newloader,
        builds.large,
        builds.pairs,
        builds.pairs14,
        kill.kill,
        slowstream.slowstream,
        busy.busy,
        latency.latency,
        idle.idle,
        flat.flat,
        scheduler.scheduler,
        coding.coding,
        wire.straylink,
        wire.encrypted,
        wire.far,
        wire.rising,
        transport.transport,
        compute.compute,
        gpu.gpu,
    )
}
