"""Whether a node that answers is also doing its work.

    healthy -> resting -> on trial -> healthy, or resting again for twice as long

A resting node gets no new work, and one on trial gets one attempt at a time.
"""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

FIRST_PAUSE_S = 1.0
MAX_PAUSE_S = 60.0
# Evidence adds up, and fades with each success. One proof is enough, or two hints close together.
PROOF, HINT = 1.0, 0.5
_ENOUGH = 0.8
_EVIDENCE_KEPT = 0.95
_PAUSE_KEPT = 0.97


class Condition(enum.Enum):
    HEALTHY = enum.auto()
    ON_TRIAL = enum.auto()
    RESTING = enum.auto()


@dataclass(eq=False)
class NodeRecords:
    """What the I/O thread has learnt about the nodes from all versions of one dataset."""

    # The connections made before the dataset's first use. A mismatch among them is an error, as
    # the user is there to see it. A node that joins later is only left out.
    initial: set[int] = field(default_factory=set)
    initial_is_complete: bool = False
    health: dict[str, "Health"] = field(default_factory=dict)
    # The evidence against each node that is not healthy. Replaced and never changed.
    unwell: Mapping[str, str] = field(default_factory=dict)

    def health_of(self, node: str) -> "Health":
        return self.health.setdefault(node, Health(node, self))


@dataclass(eq=False)
class Health:
    """The evidence against one node, and the rest that it is given once there is enough."""

    node: str = ""
    records: NodeRecords = field(default_factory=NodeRecords)
    condition: Condition = Condition.HEALTHY
    rested_at: float = float("-inf")
    pause_s: float = 0.0
    evidence: float = 0.0

    @property
    def rests_until(self) -> float:
        return self.rested_at + self.pause_s

    @property
    def has_rested_lately(self) -> bool:
        """Until it has given enough results for its pause to fade."""
        return self.pause_s > FIRST_PAUSE_S / 2

    def blame(self, weight: float, reason: str, sent_at: float, now: float) -> bool:
        """For an attempt that failed here and worked elsewhere. True if that starts a rest."""
        if self.condition is Condition.RESTING or sent_at < self.rested_at:
            return False  # It is part of the trouble that the last rest was for.
        self.evidence += weight
        if self.condition is Condition.HEALTHY and self.evidence < _ENOUGH:
            return False
        self.condition, self.rested_at, self.evidence = Condition.RESTING, now, 0.0
        self.pause_s = min(MAX_PAUSE_S, max(FIRST_PAUSE_S, 2 * self.pause_s))
        self.records.unwell = {**self.records.unwell, self.node: reason}
        return True

    def credit(self, sent_at: float) -> None:
        """For an attempt that has given a result."""
        if self.condition is Condition.ON_TRIAL and sent_at >= self.rested_at:
            self.condition, unwell = Condition.HEALTHY, self.records.unwell
            self.records.unwell = {node: why for node, why in unwell.items() if node != self.node}
        elif self.condition is Condition.HEALTHY:
            self.evidence *= _EVIDENCE_KEPT
            self.pause_s *= _PAUSE_KEPT
