"""A test's side of trainer.py."""

import json

from rpcloader import WorkerPool
from tests.cluster import trainer
from tests.cluster.sandbox import wait_for


class Training:
    def __init__(self, folder, reference_node):
        folder.mkdir()
        (folder / "events").touch()
        self._folder, self._reference_node = folder, reference_node
        self.command = ["python", trainer.__file__, str(folder)]

    def events(self, kind=None):
        whole_lines = (self._folder / "events").read_text().split("\n")[:-1]
        return [event for event in map(json.loads, whole_lines) if kind in (None, event["kind"])]

    def wait_for(self, condition, timeout_s=60):
        """Fails at once if the trainer has."""
        result = wait_for(lambda: self.events("error") or condition(), timeout_s)
        assert not self.texts("error")
        return result

    def texts(self, kind):
        return [event["text"] for event in self.events(kind)]

    def logged(self, start):
        return [text for text in self.texts("log") if text.startswith(start)]

    def stream(self):
        return [event["content"] for event in self.events("batch")]

    def wait_for_batches_from(self, *hosts):
        """Counts only batches beyond those that may have been loaded already."""
        seen = len(self.stream())
        first = seen and seen + trainer.LOOKAHEAD + 1
        self.wait_for(lambda: {e["host"] for e in self.events("batch")[first:]} >= set(hosts))

    def hold(self):
        """Returns once the trainer has paused in the middle of an epoch."""
        before = len(self.events("held"))
        (self._folder / "hold").touch()
        self.wait_for(lambda: len(self.events("held")) > before)

    def release(self):
        (self._folder / "hold").unlink()

    def set_step(self, seconds):
        (self._folder / "step").write_text(str(seconds))

    def finish(self):
        """Makes the current epoch the last."""
        (self._folder / "finish").touch()

    def undisturbed(self, epochs):
        """The stream of a run on one node of this machine."""
        pool = WorkerPool(self._reference_node, verify=False)
        with pool, trainer.make_loader(pool, delay_s=0) as loader:
            return [trainer.describe(batch) for _ in range(epochs) for batch in loader]

    def assert_undisturbed(self):
        stream = self.stream()
        assert stream == self.undisturbed(max(1, len(stream) // trainer.BATCHES))
