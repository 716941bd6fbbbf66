"""What a RemoteModule's calls have cost."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from rpcloader.stored_names import stable_name

MAX_RECENT_CALLS = 1000


@stable_name
class Cost(NamedTuple):
    """The cost of one call, or the sum over all calls of one kind."""

    kind: str
    calls: int
    # The time in the module or its optimizer, by the node's clock.
    compute_s: float
    # The rest of the round trip: packing, the network, and any wait for a CPU on the node.
    link_s: float
    sent_bytes: int
    received_bytes: int


@stable_name
@dataclass(frozen=True)
class ModuleStats:
    """What `RemoteModule.stats()` returns. Printed, it is a table."""

    # The cost of each of the latest calls, oldest first.
    recent: tuple[Cost, ...]
    # The sum for each kind of call, over the module's whole life.
    totals: dict[str, Cost]

    def __str__(self) -> str:
        width = max(map(len, ["mean of", *self.totals]))
        lines = [f"{'mean of':{width}}    calls  compute ms   link ms    sent kB  received kB"]
        for kind, calls, compute_s, link_s, sent, received in self.totals.values():
            lines.append(
                f"{kind:{width}} {calls:8} {1e3 * compute_s / calls:11.2f} "
                f"{1e3 * link_s / calls:9.2f} {sent / calls / 1e3:10.1f} "
                f"{received / calls / 1e3:12.1f}"
            )
        return "\n".join(lines)


class CallRecorder:
    """Keeps the latest calls' costs, and totals for all of them."""

    def __init__(self) -> None:
        self._recent: deque[Cost] = deque(maxlen=MAX_RECENT_CALLS)
        self._totals: dict[str, Cost] = {}

    def add(self, cost: Cost) -> None:
        self._recent.append(cost)
        if total := self._totals.get(cost.kind):
            cost = Cost(
                cost.kind,
                total.calls + cost.calls,
                total.compute_s + cost.compute_s,
                total.link_s + cost.link_s,
                total.sent_bytes + cost.sent_bytes,
                total.received_bytes + cost.received_bytes,
            )
        self._totals[cost.kind] = cost

    def report(self) -> ModuleStats:
        return ModuleStats(tuple(self._recent.copy()), self._totals.copy())
