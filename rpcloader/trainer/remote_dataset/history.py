"""Keeps a handle's list of changes from filling the trainer's memory over a long run."""

import os
from dataclasses import replace

from rpcloader.errors import warn_user
from rpcloader.trainer.client.building import BuildSteps
from rpcloader.trainer.step_storage import SpillFile, Step

_MAX_BYTES_IN_MEMORY = 16 << 20


class ChangeHistory:
    """Drops an assignment that a later one has replaced, and moves what must stay to a file.

    An assignment can be dropped only if nothing has had the chance to read it: no method, `apply`
    or setter has run on the nodes since. Anything else is replayed for a node that joins later.
    """

    def __init__(self) -> None:
        # The assignments that were made since the dataset's own code last ran, by attribute.
        self._unread: dict[str, Step] = {}
        self._file: SpillFile | None = None
        self._can_write = True

    def without_replaced(self, changed: BuildSteps, assigned: str | None) -> BuildSteps:
        """Drops the unread assignment to `assigned`, which the last step of `changed` replaces."""
        replaced = self._unread.get(assigned) if assigned else None
        return replace(changed, steps=tuple(s for s in changed.steps if s is not replaced))

    def note(self, changed: BuildSteps, assigned: str | None) -> None:
        """Records a change. `assigned` is given for an assignment that ran no dataset code."""
        if assigned is None:
            self._unread.clear()
        else:
            self._unread[assigned] = changed.steps[-1]
        may_go = set(self._unread.values())
        staying = [step for step in changed.steps if step.is_in_memory and step not in may_go]
        if self._can_write and sum(step.size for step in staying) > _MAX_BYTES_IN_MEMORY:
            self._move_to_disk(staying)

    def _move_to_disk(self, steps: list[Step]) -> None:
        try:
            if self._file is None or self._file.pid != os.getpid():
                self._file = SpillFile()
            for step in steps:
                step.move_to(self._file)
        except OSError as error:
            self._can_write = False
            warn_user(
                f"a RemoteDataset's changes can't be written to a temporary file ({error}), so "
                "they stay in memory, and take more with each. Point $TMPDIR at a folder with room."
            )
