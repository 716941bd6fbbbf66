"""`loader.stats()`: where a loader's time goes, as numbers and as a table with a verdict."""

import math
from collections.abc import Mapping
from types import MappingProxyType

from rpcloader import stored_names
from rpcloader.system.text import plain
from rpcloader.trainer.remote_loader.recorder import Recorder
from rpcloader.trainer.remote_loader.verdict import judge


class LoaderStats(dict[str, float]):
    """A flat dict of numbers, ready for a logger. Printed, it is a table and a verdict."""

    # The evidence against each node that is resting or left out. Older pickles lack this.
    resting: Mapping[str, str] = MappingProxyType({})

    def __init__(self, totals: Recorder, resting: Mapping[str, str] | None = None) -> None:
        elapsed_s = totals.elapsed_s or math.inf
        super().__init__(
            batches=totals.batches,
            samples=totals.samples,
            samples_per_s=sum(node.samples for node in totals.nodes.values()) / elapsed_s,
            wait_share=totals.wait_share,
            startup_s=totals.startup_s,
            wire_bytes=totals.wire_bytes,
            decoded_bytes=totals.decoded_bytes,
            retries=totals.retries,
            duplicates=totals.duplicates,
        )
        if totals.cache_hits or totals.cache_misses:
            self["cache_hits"], self["cache_misses"] = totals.cache_hits, totals.cache_misses
            self["cache_bytes"] = sum(node.cache_bytes for node in totals.nodes.values())
        if totals.decode_hits or totals.decode_misses:
            self.update(decode_hits=totals.decode_hits, decode_misses=totals.decode_misses)
        self.nodes = sorted(totals.nodes)
        for name, each in sorted(totals.times_in_pool().items()):
            node = each.node
            figures = {
                "workers": node.workers,
                "samples_per_s": node.samples / elapsed_s,
                "busy_share": min(1.0, each.mean_busy_workers / node.workers),
                "fetch_s": node.fetch_s,
                "collate_s": max(0.0, node.work_s - node.fetch_s),
                "transfer_s": node.transfer_s,
            }
            self.update({f"node/{name}/{key}": value for key, value in figures.items()})
        self.resting = dict(resting or {})
        for name in sorted({*self.nodes, *self.resting}):
            self[f"node/{name}/resting"] = int(name in self.resting)
        self.bottleneck, self.verdict = judge(totals)
        if calls := totals.cache_hits + totals.cache_misses:
            self.verdict += f" The cache's hit rate is {totals.cache_hits / calls:.0%}."
        if decoded := totals.decode_hits + totals.decode_misses:
            share = totals.decode_hits / decoded
            self.verdict += f" {share:.0%} of the images and clips came decoded from the cache."

    def __reduce__(self) -> tuple[object, ...]:
        return stored_names.new, ("LoaderStats",), vars(self), None, iter(self.items())

    def __str__(self) -> str:
        # Older pickles lack the start-up time.
        startup = f", start-up {self['startup_s']:.1f} s" if "startup_s" in self else ""
        lines = [
            f"{self['samples_per_s']:,.0f} samples/s, waiting {self['wait_share']:.0%}{startup}; "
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
