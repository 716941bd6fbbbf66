"""Words a loader's bottleneck for the user, with the option or the change that would lift it."""

from typing import Literal

from rpcloader.net.addresses import INLINE
from rpcloader.system.text import counted
from rpcloader.trainer.remote_loader.recorder import Recorder
from rpcloader.trainer.scheduling.bottleneck import (
    BUSY_SHARE,
    TOLERATED_WAIT_SHARE,
    Limit,
    Utilization,
)

Bottleneck = Limit | Literal["unknown"]

# A shorter wait than this, beside idle nodes, is not worth a change to the program.
NOTABLE_WAIT_SHARE = 0.1
_MAX_TOLD_GROWTH = 20
_NEARLY = 0.99
_FAR_ROUND_TRIP_S = 0.002
_FED = "Bound by the trainer: more nodes would not help."
_STARTUP = (
    "Bound by start-up: the trainer waited longer for its epochs to start than for all of their "
    "other batches, so more nodes would not help."
)
# Start-up that takes this many times as long as the work has hidden most of that work.
_HIDING_STARTUP = 10


def judge(totals: Recorder) -> tuple[Bottleneck, str]:
    """Returns the bottleneck and the verdict, in which a colon or a full stop ends the cause."""
    if not totals.elapsed_s:
        return "unknown", "Too few batches for a verdict."
    # In an epoch of few batches, the first one may be all that the trainer waits for.
    if totals.wait_s + totals.first_batches_s >= NOTABLE_WAIT_SHARE * totals.elapsed_s:
        if INLINE in totals.nodes:
            return "trainer", "Bound by loading inline, which is for debugging: name nodes instead."
        if advice := _too_few_batches(totals):
            return "trainer", advice
    if totals.wait_share <= TOLERATED_WAIT_SHARE or INLINE in totals.nodes:
        return "trainer", _FED
    used = Utilization.of([(each.node, each.seconds) for each in totals.times_in_pool().values()])
    rivals_s = sum(node.rivals_s for node in totals.nodes.values())
    workers_share = used.busy_share * (1 + rivals_s / max(totals.work_s, 1e-9))
    streams_share = totals.work_s / totals.streams / totals.elapsed_s if totals.streams else 0.0
    used = used._replace(busy_share=max(workers_share, streams_share))
    if used.limit == "trainer":
        return _why_nodes_idle(totals)
    if totals.startup_s > _HIDING_STARTUP * max(totals.wait_s, totals.work_s / totals.workers()):
        return "trainer", _STARTUP
    if used.limit == "network":
        rate = totals.wire_bytes * 8 / totals.elapsed_s / 1e9
        return "network", (
            f"Bound by the network, at {rate:.2f} Gbit/s: send fewer bytes (uint8 images with "
            "device_transform), or use a faster link."
        )
    if used.limit == "storage":
        return "storage", (
            "Bound by storage: workers mostly wait rather than compute. Use faster or local "
            "storage, rpcloader.cached, or launchers without --workers, which then run more."
        )
    overlap = max(1.0, used.busy_share)
    if totals.streams and streams_share >= workers_share * _NEARLY:
        return _more_cpus(totals, totals.streams, totals.work_s / overlap, " Raise num_workers.")
    return _more_cpus(totals, totals.workers(), (totals.work_s + rivals_s) / overlap)


def _more_cpus(
    totals: Recorder, workers: int, work_s: float, remedy: str = ""
) -> tuple[Bottleneck, str]:
    training_s = totals.elapsed_s - totals.wait_s - totals.first_batches_s
    wanted = max(1, round(work_s / max(training_s, 1e-9) - workers))
    # Each batch of an epoch occupies one worker, or with seeding="sample" each sample does.
    per_batch = totals.samples // totals.batches if totals.limits.seeds_samples else 1
    usable = totals.longest_epoch * per_batch - workers
    if totals.longest_epoch and usable <= 0:
        return "trainer", _short_epoch(totals)
    if totals.longest_epoch and usable < min(wanted, workers * _MAX_TOLD_GROWTH + 1):
        more = counted(usable, "more worker")
        return "cpu", (
            f"Bound by the nodes' CPUs: about {more} would shorten the wait, and an "
            f"epoch of {totals.longest_epoch} batches can use no more.{remedy}"
        )
    most = workers * _MAX_TOLD_GROWTH
    more = counted(min(wanted, most), "more worker")
    needed = f"over {more}" if wanted > most else f"about {more}"
    return "cpu", f"Bound by the nodes' CPUs: {needed} would end the wait.{remedy}"


def _why_nodes_idle(totals: Recorder) -> tuple[Bottleneck, str]:
    """Explains a wait beside workers and links that have time to spare."""
    if totals.wait_share < NOTABLE_WAIT_SHARE:
        return "trainer", _FED
    if totals.limits.is_held_back:
        return "trainer", (
            "Bound by lookahead: the sampler could react to training, so it is drawn only as far "
            "ahead as the workers need. If it doesn't react, pass lookahead=2048."
        )
    if advice := _too_far(totals):
        return "network", advice
    if _is_short(totals):
        return "trainer", _short_epoch(totals)
    if totals.startup_s > totals.wait_s:
        return "trainer", _STARTUP
    return "trainer", (
        "Bound by the trainer's cost per batch, or by round trips: workers and links are mostly "
        "idle, so more nodes would not help. Use larger batches, or raise prefetch_factor or "
        "lookahead if set."
    )


def _is_short(totals: Recorder) -> bool:
    return not totals.streams and 0 < totals.longest_epoch < BUSY_SHARE * totals.workers()


def _short_epoch(totals: Recorder) -> str:
    remedy = 'Pass seeding="sample", which lets workers share a batch.'
    if totals.streams:
        remedy = "Use smaller batches."
    elif totals.limits.seeds_samples:
        remedy = (
            "Use smaller batches. Workers share one only within a node, and only if the dataset "
            "has no __getitems__."
        )
    batches, workers = totals.longest_epoch, totals.workers()
    effect = f"can't keep {workers}" if batches < workers else f"can keep only {batches}"
    return f"Bound by the epoch's length: its {batches} batches {effect} workers busy. {remedy}"


def _too_few_batches(totals: Recorder) -> str | None:
    """Advises a loader whose batches each take one worker, and are never enough for all workers."""
    lookahead, workers = totals.limits.lookahead, totals.workers()
    if totals.streams or totals.limits.seeds_samples:
        return None
    if _is_short(totals):
        return _short_epoch(totals)
    if lookahead is not None and lookahead + 1 < BUSY_SHARE * workers:
        return (
            f"Bound by lookahead={lookahead}, which keeps {lookahead + 1} of {workers} workers "
            f"busy. Raise lookahead to about {_depth(totals) * workers}, or leave it unset."
        )
    return None


def _batch_s(totals: Recorder) -> float:
    return totals.work_s / max(1, totals.batches - 1)


def _round_trip_s(totals: Recorder) -> float:
    return max(node.round_trip_s for node in totals.nodes.values())


def _depth(totals: Recorder) -> int:
    """How many batches a worker needs in flight. Asking for one and fetching it take two trips."""
    return 2 + round(2 * _round_trip_s(totals) / max(_batch_s(totals), 1e-4))


def _too_far(totals: Recorder) -> str | None:
    """Names the option that keeps too little work in flight for the round trip, if that is long."""
    limits, depth, workers = totals.limits, _depth(totals), totals.workers()
    if _round_trip_s(totals) < max(_batch_s(totals) / 4, _FAR_ROUND_TRIP_S):
        return None
    if totals.streams:
        remedy = f"Set prefetch_factor to about {depth}."
    elif limits.prefetch_factor is not None and limits.prefetch_factor < depth:
        remedy = f"Raise prefetch_factor to about {depth}, or leave it unset."
    elif limits.lookahead is not None and limits.lookahead < depth * workers:
        remedy = f"Raise lookahead to about {depth * workers}, or leave it unset."
    elif totals.startup_s > totals.wait_s:
        return None
    else:
        remedy = "Use larger batches, or raise max_buffer_bytes."
    return f"Bound by round trips of {_round_trip_s(totals) * 1e3:.0f} ms. {remedy}"
