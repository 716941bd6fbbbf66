"""Tracks whether a node that answers is also doing its work.

    healthy -> resting -> on trial -> healthy, or resting again for twice as long

A resting node gets no new work, and one on trial gets one attempt at a time.
"""

import enum
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field

from rpcloader.system.rate_limit import doubled_pause

FIRST_PAUSE_S = 1.0
MAX_PAUSE_S = 60.0
# Evidence adds up, and fades with each success. One proof is enough, or two hints close together.
PROOF, HINT = 1.0, 0.5
_ENOUGH = 0.8
_EVIDENCE_KEPT = 0.95
_PAUSE_KEPT = 0.97
_numbers = itertools.count(1)


def next_pause_s(pause_s: float) -> float:
    """Returns how long to leave a node alone that has failed again after a pause of `pause_s`."""
    return doubled_pause(pause_s, FIRST_PAUSE_S, MAX_PAUSE_S)


class Condition(enum.Enum):
    HEALTHY = enum.auto()
    ON_TRIAL = enum.auto()
    RESTING = enum.auto()


@dataclass(eq=False)
class ConnectedNode:
    """One connection to a node. A node that connects again gets a new one, with the same name."""

    name: str


@dataclass(eq=False)
class NodeRecords:
    """What the I/O thread has learnt about the nodes from all versions of one dataset."""

    number: int = field(default_factory=_numbers.__next__)
    # The nodes that connected before the dataset's first use. A mismatch among them is an error,
    # as the user is there to see it. A node that joins later is only left out.
    initial: set[ConnectedNode] = field(default_factory=set)
    initial_is_complete: bool = False
    health: dict[str, "Health"] = field(default_factory=dict)
    # Why each node that is not healthy was rested. The mapping is replaced and never changed,
    # so that it can be published to other threads.
    unwell: Mapping[str, str] = field(default_factory=dict)

    def health_of(self, node: str) -> "Health":
        return self.health.setdefault(node, Health(node, self))

    def note_connected(self, node: ConnectedNode) -> bool:
        """Returns whether the node is one of the initial ones."""
        if not self.initial_is_complete:
            self.initial.add(node)
        return node in self.initial

    def close_initial(self) -> None:
        """Any node that connects from now on joins late."""
        self.initial_is_complete = True


@dataclass(eq=False)
class Health:
    """The evidence against one node, and the rest that it is given once there is enough."""

    node: str
    records: NodeRecords
    condition: Condition = Condition.HEALTHY
    rested_at: float = float("-inf")
    pause_s: float = 0.0
    evidence: float = 0.0

    @property
    def rests_until(self) -> float:
        return self.rested_at + self.pause_s

    @property
    def has_rested_lately(self) -> bool:
        """Stays true until the node has given enough results for its pause to fade."""
        return self.pause_s > FIRST_PAUSE_S / 2

    def blame(self, weight: float, reason: str, started_at: float, now: float) -> bool:
        """Records an attempt that failed here and worked elsewhere. True if that starts a rest."""
        if self.condition is Condition.RESTING or started_at < self.rested_at:
            return False  # The attempt is part of the trouble that the last rest was for.
        self.evidence += weight
        if self.condition is Condition.HEALTHY and self.evidence < _ENOUGH:
            return False
        self.condition, self.rested_at, self.evidence = Condition.RESTING, now, 0.0
        self.pause_s = next_pause_s(self.pause_s)
        self.records.unwell = {**self.records.unwell, self.node: reason}
        return True

    def credit(self, started_at: float) -> None:
        """Records an attempt that has given a result."""
        if self.condition is Condition.ON_TRIAL and started_at >= self.rested_at:
            self.condition, unwell = Condition.HEALTHY, self.records.unwell
            self.records.unwell = {node: why for node, why in unwell.items() if node != self.node}
        elif self.condition is Condition.HEALTHY:
            self.evidence *= _EVIDENCE_KEPT
            self.pause_s *= _PAUSE_KEPT
