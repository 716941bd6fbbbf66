"""One version of a dataset, wanted on every node. Shared by its user and the I/O thread."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from rpcloader.trainer.work import Crew
from rpcloader.wire.codec import Packed
from rpcloader.wire.messages import Description


class Problem(NamedTuple):
    summary: str
    # Called on the user's thread, since it may unpickle.
    make_error: Callable[[], BaseException]


@dataclass
class Lineage:
    """What the versions of one dataset have in common.

    Nodes that connect before its first use are founders. Trouble on a founder is an error, as the
    user is there to see it; a node that joins later is only left out.
    """

    started: bool = False
    founders: set[int] = field(default_factory=set)


@dataclass(eq=False)
class Job:
    steps: tuple[Packed, ...]
    # What a node is doing while it applies the steps, for messages.
    doing: str
    lineage: Lineage = field(default_factory=Lineage)
    share: int = 0
    eager: bool = False
    isolated: bool = False
    # Two requests whose answers tell whether copies agree.
    probes: tuple[Packed, ...] = ()
    expected_length: int | None = None
    crew: Crew = field(default_factory=Crew)

    # Written by the I/O thread.
    problem: Problem | None = None
    # Why its copies may differ, for a user of it that has no probes to tell.
    doubt: str = ""
    description: Description | None = None
    serving: int = 0
    arriving: int = 0
    arriving_founders: int = 0
    probing: int = 0
    states: dict[str, str] = field(default_factory=dict)
