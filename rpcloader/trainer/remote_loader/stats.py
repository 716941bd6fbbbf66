"""Where a loader's time goes, and what to do about it."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Literal, NamedTuple

from rpcloader.cache.hit_rate import HitRate
from rpcloader.net.addresses import INLINE
from rpcloader.system.text import plain
from rpcloader.trainer.scheduling.records import ReceivedResult

Bottleneck = Literal["trainer", "cpu", "storage", "network", "unknown"]

_TOLERABLE_WAIT_SHARE = 0.1
_HARDLY_BUSY_SHARE = 0.4
_FULLY_BUSY_SHARE = 0.8
_MAX_TOLD_GROWTH = 20
_NEARLY = 0.99
_FAR_ROUND_TRIP_S = 0.002
# Nodes get work in turn, so one that sends nothing for this many batches per worker is away.
_ABSENT_AFTER_ROUNDS = 2


class Limits(NamedTuple):
    """The loader's options that can keep workers idle."""

    prefetch_factor: int | None = None
    lookahead: int | None = None
    seeds_samples: bool = False
    # The sampler may react to training, and so is drawn only a little ahead.
    is_held_back: bool = False


class _Moment(NamedTuple):
    batches: int
    elapsed_s: float


@dataclass
class _NodeTotals:
    """Sums over the batches that one node has delivered."""

    workers: int = 0
    samples: int = 0
    fetch_s: float = 0.0
    collate_s: float = 0.0
    pack_s: float = 0.0
    blocked_s: float = 0.0
    transfer_s: float = 0.0
    # Other trainers' work that this one had to wait for.
    rivals_work_s: float = 0.0
    # The latest.
    round_trip_s: float = 0.0
    cache_bytes: int = 0
    # When work on its first batch began, and when its latest was delivered.
    first: _Moment | None = None
    last: _Moment = field(default=_Moment(0, 0.0))

    @property
    def work_s(self) -> float:
        return self.fetch_s + self.collate_s + self.pack_s


class _TimeInPool(NamedTuple):
    node: _NodeTotals
    seconds: float
    has_ended: bool

    def max_workers(self, part_s: float) -> float:
        return part_s / self.seconds if self.seconds else 0.0


@dataclass
class Recorder:
    """One loader's running totals, from which its LoaderStats are made.

    Rates leave out the wait for the very first batch, and the time between epochs.
    """

    batches: int = 0
    samples: int = 0
    wire_bytes: int = 0
    decoded_bytes: int = 0
    retries: int = 0
    duplicates: int = 0
    cache_hits: int = 0
    cache_misses: int = 0
    hit_rate: HitRate = field(default_factory=HitRate)
    elapsed_s: float = 0.0
    wait_s: float = 0.0
    limits: Limits = field(default_factory=Limits)
    # The most batches in an epoch that has ended, and the count when the latest one started.
    longest_epoch: int = 0
    batches_before_epoch: int | None = None
    # The most workers that can be of use, if that is fewer than the nodes have.
    streams: int | None = None
    nodes: defaultdict[str, _NodeTotals] = field(default_factory=lambda: defaultdict(_NodeTotals))

    def start_epoch(self, limits: Limits) -> None:
        self.limits, self.batches_before_epoch = limits, self.batches
        self.hit_rate.start_epoch()

    def end_epoch(self) -> None:
        if self.batches_before_epoch is not None:
            self.longest_epoch = max(self.longest_epoch, self.batches - self.batches_before_epoch)
        self.hit_rate.end_epoch()

    def reset(self) -> None:
        fresh = Recorder(limits=self.limits, longest_epoch=self.longest_epoch, streams=self.streams)
        vars(self).update(vars(fresh), hit_rate=self.hit_rate)

    def add(self, received: ReceivedResult, elapsed_s: float, wait_s: float) -> None:
        timing, node = received.timing, self.nodes[received.node]
        self.batches += 1
        self.retries += received.retries
        self.duplicates += received.duplicates
        self.samples += timing.samples
        self.wire_bytes += received.wire_bytes
        self.decoded_bytes += received.decoded_bytes
        node.workers, node.round_trip_s = received.workers, received.round_trip_s
        if timing.cache_hits or timing.cache_misses:
            self.hit_rate.add(received.node, timing.cache_hits, timing.cache_misses)
            self.cache_hits += timing.cache_hits
            self.cache_misses += timing.cache_misses
            node.cache_bytes = timing.cache_bytes or node.cache_bytes
        if self.batches > 1:
            self.elapsed_s += elapsed_s
        node.last = _Moment(self.batches, self.elapsed_s)
        if node.first is None:
            began_s = self.elapsed_s - timing.total_s - received.transfer_s
            node.first = _Moment(self.batches, max(0.0, began_s))
        if self.batches == 1:
            return
        self.wait_s += wait_s
        node.samples += timing.samples
        node.fetch_s += timing.fetch_s
        node.collate_s += timing.collate_s
        node.pack_s += timing.pack_s
        node.blocked_s += timing.blocked_s
        node.transfer_s += received.transfer_s
        node.rivals_work_s += timing.rivals_s

    def workers(self) -> int:
        """Of the nodes that are still there."""
        return sum(
            each.node.workers for each in self.times_in_pool().values() if not each.has_ended
        )

    def times_in_pool(self) -> dict[str, _TimeInPool]:
        """Each node's time in the pool. It is not idle before it has joined or once it has left."""
        limit = _ABSENT_AFTER_ROUNDS * sum(node.workers for node in self.nodes.values())
        times = {}
        for name, node in self.nodes.items():
            joined_s = node.first.elapsed_s if node.first and node.first.batches > limit else 0.0
            has_left = self.batches - node.last.batches > limit
            until_s = node.last.elapsed_s if has_left else self.elapsed_s
            times[name] = _TimeInPool(node, until_s - joined_s, has_left)
        return times


class LoaderStats(dict[str, float]):
    """A flat dict of numbers, ready for a logger. Printed, it is a table and a verdict."""

    # The evidence against each node that is resting or left out. Empty in older pickles.
    resting: Mapping[str, str] = MappingProxyType({})

    def __init__(self, totals: Recorder, resting: Mapping[str, str] | None = None) -> None:
        elapsed_s = totals.elapsed_s or math.inf
        super().__init__(
            batches=totals.batches,
            samples=totals.samples,
            samples_per_s=sum(node.samples for node in totals.nodes.values()) / elapsed_s,
            wait_share=totals.wait_s / elapsed_s,
            wire_bytes=totals.wire_bytes,
            decoded_bytes=totals.decoded_bytes,
            retries=totals.retries,
            duplicates=totals.duplicates,
        )
        if totals.cache_hits or totals.cache_misses:
            self["cache_hits"], self["cache_misses"] = totals.cache_hits, totals.cache_misses
            self["cache_bytes"] = sum(node.cache_bytes for node in totals.nodes.values())
        self.nodes = sorted(totals.nodes)
        for name, each in sorted(totals.times_in_pool().items()):
            node = each.node
            figures = {
                "workers": node.workers,
                "samples_per_s": node.samples / elapsed_s,
                "busy_share": min(1.0, each.max_workers(node.work_s) / node.workers),
                "fetch_s": node.fetch_s,
                "collate_s": node.collate_s + node.pack_s,
                "transfer_s": node.transfer_s,
            }
            self.update({f"node/{name}/{key}": value for key, value in figures.items()})
        self.resting = dict(resting or {})
        for name in sorted({*self.nodes, *self.resting}):
            self[f"node/{name}/resting"] = int(name in self.resting)
        self.bottleneck, self.verdict = _judge(totals)

    def __reduce__(self) -> tuple[object, ...]:
        return dict.__new__, (type(self),), vars(self), None, iter(self.items())

    def __str__(self) -> str:
        lines = [
            f"{self['samples_per_s']:,.0f} samples/s, waiting {self['wait_share']:.0%}; "
            f"{self['wire_bytes'] / 1e6:,.1f} MB received, {self['decoded_bytes'] / 1e6:,.1f} MB "
            f"decoded; {self['retries']} retries, {self['duplicates']} duplicates"
        ]
        if "cache_hits" in self:
            calls = self["cache_hits"] + self["cache_misses"]
            lines.append(
                f"cache: {self['cache_hits']:,} hits in {calls:,} calls "
                f"({self['cache_hits'] / calls:.0%}), {self['cache_bytes'] / 1e6:,.1f} MB held"
            )
        width = max(map(len, ["node", *self.nodes]))
        lines.append(f"{'node':<{width}}  workers  samples/s  busy  fetch s  collate s  transfer s")
        for name in self.nodes:
            workers, rate, busy, fetch, collate, transfer, *_ = (
                value for key, value in self.items() if key.startswith(f"node/{name}/")
            )
            lines.append(
                f"{name:<{width}}  {workers:7}  {rate:9,.0f}  {busy:4.0%}  {fetch:7.1f}  "
                f"{collate:9.1f}  {transfer:10.1f}"
            )
        for name, reason in sorted(self.resting.items()):
            lines.append(f"{name} is resting: {plain(reason)}")
        return "\n".join([*lines, self.verdict])


def _judge(totals: Recorder) -> tuple[Bottleneck, str]:
    if not totals.elapsed_s:
        return "unknown", "Too few batches for a verdict."
    nodes = totals.nodes.values()
    wait_share = totals.wait_s / totals.elapsed_s
    if wait_share < _TOLERABLE_WAIT_SHARE:
        return "trainer", "Bound by the trainer: more nodes would not help."
    if INLINE in totals.nodes:
        return "trainer", "Bound by loading inline, which is for debugging: name nodes instead."
    if advice := _too_few_batches(totals):
        return "trainer", advice
    times, streams = totals.times_in_pool().values(), totals.streams or math.inf
    capacity_s = sum(each.seconds * each.node.workers for each in times)
    work_s = sum(node.work_s for node in nodes)
    all_work_s = work_s + sum(node.rivals_work_s for node in nodes)
    workers_share, streams_share = all_work_s / capacity_s, work_s / streams / totals.elapsed_s
    busy_share = max(workers_share, streams_share)
    link_share = max(each.max_workers(each.node.transfer_s) for each in times)
    if max(busy_share, link_share) < _FULLY_BUSY_SHARE and totals.limits.is_held_back:
        return "trainer", (
            "Bound by lookahead: the sampler could react to training, so it is drawn only as far "
            "ahead as the workers need. If it doesn't react, pass lookahead=2048."
        )
    if max(busy_share, link_share) < _FULLY_BUSY_SHARE and (advice := _too_far(totals)):
        return "network", advice
    if busy_share < _FULLY_BUSY_SHARE and totals.limits.seeds_samples and _is_short(totals):
        return "trainer", (
            f"{_short_epoch(totals)} Use smaller batches. Workers share one only within a node, "
            "and only if the dataset has no __getitems__."
        )
    if max(busy_share, link_share) < _HARDLY_BUSY_SHARE:
        return "trainer", (
            "Bound by the trainer's cost per batch, or by round trips: workers and links are "
            "mostly idle. Use larger batches, or raise prefetch_factor or lookahead if set."
        )
    if link_share > busy_share:
        rate = totals.wire_bytes * 8 / totals.elapsed_s / 1e9
        return "network", (
            f"Bound by the network, at {rate:.2f} Gbit/s: send fewer bytes (uint8 images with "
            "device_transform), or use a faster link."
        )
    if sum(node.blocked_s for node in nodes) > work_s / 2:
        return "storage", (
            "Bound by storage: workers mostly wait rather than compute. Use faster or local "
            "storage, rpcloader.cached, or launchers without --workers, which then run more."
        )
    if totals.streams and streams_share >= workers_share * _NEARLY:
        workers, unit, useful_s = totals.streams, "streams (num_workers)", work_s
    else:
        workers, unit, useful_s = totals.workers(), "workers", all_work_s
    useful_s /= max(1.0, busy_share)
    growth = useful_s / max(totals.elapsed_s - totals.wait_s, 1e-9) / workers
    needed = (
        f"over {workers * _MAX_TOLD_GROWTH}"
        if growth > _MAX_TOLD_GROWTH + 1
        else f"about {max(1, round(workers * (growth - 1)))}"
    )
    return "cpu", f"Bound by the nodes' CPUs: {needed} more {unit} would end the wait."


def _is_short(totals: Recorder) -> bool:
    return not totals.streams and 0 < totals.longest_epoch < _FULLY_BUSY_SHARE * totals.workers()


def _short_epoch(totals: Recorder) -> str:
    return (
        f"Bound by the epoch's length: its {totals.longest_epoch} batches can't keep "
        f"{totals.workers()} workers busy."
    )


def _too_few_batches(totals: Recorder) -> str | None:
    """If each batch has one worker, and there are never enough of them for all."""
    lookahead, workers = totals.limits.lookahead, totals.workers()
    if totals.streams or totals.limits.seeds_samples:
        return None
    if _is_short(totals):
        return f'{_short_epoch(totals)} Pass seeding="sample", which lets them share a batch.'
    if lookahead is not None and lookahead + 1 < _FULLY_BUSY_SHARE * workers:
        return (
            f"Bound by lookahead={lookahead}, which keeps {lookahead + 1} of {workers} workers "
            f"busy. Raise lookahead to about {_depth(totals) * workers}, or leave it unset."
        )
    return None


def _batch_s(totals: Recorder) -> float:
    return sum(node.work_s for node in totals.nodes.values()) / max(1, totals.batches - 1)


def _round_trip_s(totals: Recorder) -> float:
    return max(node.round_trip_s for node in totals.nodes.values())


def _depth(totals: Recorder) -> int:
    """For each worker. A batch takes one round trip to be asked for, and one to be fetched."""
    return 2 + round(2 * _round_trip_s(totals) / max(_batch_s(totals), 1e-4))


def _too_far(totals: Recorder) -> str | None:
    """For workers and links that have time to spare: the option that keeps work from them."""
    limits, depth, workers = totals.limits, _depth(totals), totals.workers()
    if _round_trip_s(totals) < max(_batch_s(totals) / 4, _FAR_ROUND_TRIP_S):
        return None
    if totals.streams:
        remedy = f"Set prefetch_factor to about {depth}."
    elif limits.prefetch_factor is not None and limits.prefetch_factor < depth:
        remedy = f"Raise prefetch_factor to about {depth}, or leave it unset."
    elif limits.lookahead is not None and limits.lookahead < depth * workers:
        remedy = f"Raise lookahead to about {depth * workers}, or leave it unset."
    else:
        remedy = "Use larger batches, or raise the pool's max_buffer_bytes."
    return f"Bound by round trips of {_round_trip_s(totals) * 1e3:.0f} ms. {remedy}"
