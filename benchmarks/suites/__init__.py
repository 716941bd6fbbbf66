"""The registry, in running order.

A benchmark is a function that takes a `Bench` and returns or yields `Row`s, with a one-line
docstring for `--help`. To add one, write it in a file here and list it below.
"""

from benchmarks.suites import (
    busy,
    coding,
    compute,
    flat,
    gpu,
    idle,
    kill,
    latency,
    links,
    scheduler,
    throughput,
    transport,
)

BENCHMARKS = {
    run.__name__: run
    for run in (
        throughput.jpeg,
        throughput.bulk,
        throughput.bulk128,
        throughput.tiny,
        links.gigabit,
        links.slowlink,
        throughput.wide,
        throughput.uneven,
        kill.kill,
        busy.busy,
        latency.latency,
        idle.idle,
        flat.flat,
        scheduler.scheduler,
        coding.coding,
        transport.transport,
        compute.compute,
        gpu.gpu,
    )
}
