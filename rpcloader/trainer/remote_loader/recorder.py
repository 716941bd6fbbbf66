"""A loader's running totals: what it has delivered, and where the time went."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from rpcloader.cache.hit_rate import HitRate
from rpcloader.trainer.scheduling.bottleneck import NodeTotals
from rpcloader.trainer.scheduling.records import ReceivedResult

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


class _RecordedNode(NodeTotals):
    # These two are the latest values that the node has reported.
    round_trip_s: float = 0.0
    cache_bytes: int = 0
    # When work on the node's first batch began, and when its latest batch was delivered.
    first: _Moment | None = None
    last: _Moment = _Moment(0, 0.0)


class _TimeInPool(NamedTuple):
    node: _RecordedNode
    seconds: float
    has_ended: bool

    @property
    def mean_busy_workers(self) -> float:
        return self.node.work_s / self.seconds if self.seconds else 0.0


@dataclass
class Recorder:
    """One loader's running totals, from which its LoaderStats are made.

    The wait for an epoch's first batch is start-up, and no part of `wait_s`. Rates leave out the
    very first batch, the time between epochs, and the start-up in which no batch was being made.
    """

    batches: int = 0
    samples: int = 0
    wire_bytes: int = 0
    decoded_bytes: int = 0
    retries: int = 0
    duplicates: int = 0
    cache_hits: int = 0
    cache_misses: int = 0
    decode_hits: int = 0
    decode_misses: int = 0
    hit_rate: HitRate = field(default_factory=HitRate)
    elapsed_s: float = 0.0
    wait_s: float = 0.0
    startup_s: float = 0.0
    # The part of `startup_s` in which first batches were made and sent. `elapsed_s` has it too.
    first_batches_s: float = 0.0
    is_starting: bool = True
    limits: Limits = field(default_factory=Limits)
    # The most batches in an epoch that has ended, and the count when the latest epoch started.
    longest_epoch: int = 0
    batches_before_epoch: int | None = None
    # The most workers that can be of use, if that is fewer than the nodes have.
    streams: int | None = None
    nodes: defaultdict[str, _RecordedNode] = field(
        default_factory=lambda: defaultdict(_RecordedNode)
    )
    # integrations/report.py sets the next two. It resets `recent`, which records the same batches.
    recent: "Recorder | None" = None
    # This is called after each batch, and with True at an epoch's end.
    listener: Callable[[bool], None] | None = None

    @property
    def wait_share(self) -> float:
        return self.wait_s / self.elapsed_s if self.elapsed_s else 0.0

    @property
    def work_s(self) -> float:
        return sum(node.work_s for node in self.nodes.values())

    def start_epoch(self, limits: Limits) -> None:
        self.limits, self.batches_before_epoch, self.is_starting = limits, self.batches, True
        self.hit_rate.start_epoch()
        if self.recent:
            self.recent.is_starting = True

    def end_epoch(self) -> None:
        if self.batches_before_epoch is not None:
            self.longest_epoch = max(self.longest_epoch, self.batches - self.batches_before_epoch)
        self.hit_rate.end_epoch()
        if self.listener:
            self.listener(True)

    def emptied(self) -> "Recorder":
        """Returns a recorder with no batches, which knows what this one does of the loader."""
        recorder = Recorder(is_starting=self.is_starting)
        self._describe_loader_to(recorder)
        return recorder

    def _describe_loader_to(self, other: "Recorder") -> None:
        other.limits, other.streams = self.limits, self.streams
        other.longest_epoch = self.longest_epoch

    def reset(self) -> None:
        kept = {"hit_rate": self.hit_rate, "recent": self.recent, "listener": self.listener}
        vars(self).update(vars(self.emptied()), **kept)

    def add(self, received: ReceivedResult, elapsed_s: float, wait_s: float) -> None:
        """`elapsed_s` have passed since the epoch's last batch, `wait_s` of them inside next()."""
        if self.recent:
            self._describe_loader_to(self.recent)
            self.recent.add(received, elapsed_s, wait_s)
        timing, node = received.timing, self.nodes[received.node]
        making_s = timing.total_s + received.transfer_s
        self.batches += 1
        self.retries += received.retries
        self.duplicates += received.duplicates
        self.samples += timing.samples
        self.wire_bytes += received.wire_bytes
        self.decoded_bytes += received.decoded_bytes
        node.workers, node.round_trip_s = received.workers, received.round_trip_s
        self.decode_hits += timing.decode_hits
        self.decode_misses += timing.decode_misses
        if timing.cache_hits or timing.cache_misses:
            self.hit_rate.add(received.node, timing.cache_hits, timing.cache_misses)
            self.cache_hits += timing.cache_hits
            self.cache_misses += timing.cache_misses
            node.cache_bytes = timing.cache_bytes or node.cache_bytes
        if self.is_starting:
            self.startup_s += wait_s
            elapsed_s, wait_s = min(wait_s, making_s), 0.0
        if self.batches > 1:
            self.elapsed_s += elapsed_s
            self.wait_s += wait_s
            self.first_batches_s += elapsed_s if self.is_starting else 0.0
            node.count(timing, received.workers, received.transfer_s)
        self.is_starting = False
        node.last = _Moment(self.batches, self.elapsed_s)
        if node.first is None:
            node.first = _Moment(self.batches, max(0.0, self.elapsed_s - making_s))
        if self.listener:
            self.listener(False)

    def workers(self) -> int:
        """Counts the workers of the nodes that are still in the pool."""
        return sum(
            each.node.workers for each in self.times_in_pool().values() if not each.has_ended
        )

    def times_in_pool(self) -> dict[str, _TimeInPool]:
        """Each node's time in the pool. A node is not idle before it joins or after it leaves."""
        limit = _ABSENT_AFTER_ROUNDS * sum(node.workers for node in self.nodes.values())
        times = {}
        for name, node in self.nodes.items():
            joined_s = node.first.elapsed_s if node.first and node.first.batches > limit else 0.0
            has_left = self.batches - node.last.batches > limit
            until_s = node.last.elapsed_s if has_left else self.elapsed_s
            times[name] = _TimeInPool(node, until_s - joined_s, has_left)
        return times
