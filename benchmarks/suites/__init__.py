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
    scheduler,
    tfdata,
    throughput,
    transport,
    wire,
)

BENCHMARKS = {
    run.__name__: run
    for run in (
        throughput.jpeg,
        throughput.bulk,
        throughput.bulk128,
        throughput.tiny,
        tfdata.tfdata,
        links.gigabit,
        links.slowlink,
        throughput.wide,
        throughput.uneven,
        cores.short,
        cores.storage,
        cache.cachejpeg,
        cache.cachevolume,
        builds.ranks,
        builds.changed,
        builds.large,
        kill.kill,
        busy.busy,
        latency.latency,
        idle.idle,
        flat.flat,
        scheduler.scheduler,
        coding.coding,
        wire.strays,
        wire.straylink,
        wire.encrypted,
        wire.far,
        wire.rising,
        transport.transport,
        compute.compute,
        gpu.gpu,
    )
}
