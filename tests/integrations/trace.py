"""What a training loop saw, and what every framework's test asserts about it."""

from dataclasses import dataclass, field

from tests.integrations.samples import BATCH, SIZE
from tests.nodes import wait_until

# More than any framework reads ahead on its own (four batches), so only overlapping requests get
# this far while the loop stands at its first step.
AHEAD = 5 * BATCH


@dataclass
class Trace:
    witness: object
    loads: bool = True
    indices: list = field(default_factory=list)
    draws: list = field(default_factory=list)
    made_at_first_step: int = 0

    def step(self, batch):
        if self.loads and not self.indices:
            wait_until(lambda: len(self.witness.read()[0]) >= AHEAD)
            self.made_at_first_step = len(self.witness.read()[0])
        self.indices += [int(index) for index in batch["index"]]
        if "x" in batch:
            self.draws += batch["x"].flatten().tolist()

    def run(self, loader):
        for batch in loader:
            self.step(batch)
        return self


def assert_remote(*traces):
    """Given each rank's trace: the samples were made on the nodes, by overlapping requests."""
    made = set()
    for trace in traces:
        indices, places = trace.witness.read()
        made |= indices
        if trace.loads:
            assert places and places <= {"a", "b"}
            assert trace.made_at_first_step >= AHEAD
        else:
            assert not places
    assert {index for trace in traces for index in trace.indices} <= made


def assert_whole_epochs(*traces, epochs=1):
    """Also that in each epoch, each sample was seen once across the ranks."""
    assert_remote(*traces)
    share = SIZE // len(traces)
    assert [len(trace.indices) for trace in traces] == [share * epochs] * len(traces)
    for start in range(0, share * epochs, share):
        seen = [index for trace in traces for index in trace.indices[start : start + share]]
        assert sorted(seen) == list(range(SIZE))
