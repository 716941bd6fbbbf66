"""Tells the user which of the process's loaders are served, and how that went."""

import os
import sys
from collections.abc import Callable
from multiprocessing.util import Finalize

from rpcloader.system.rank import is_first_rank
from rpcloader.system.text import plain
from rpcloader.trainer.remote_loader.recorder import Recorder
from rpcloader.trainer.remote_loader.stats import LoaderStats


class ServingReport:
    """The summary, printed at the end, of which loaders were served and which stayed local.

    Goes by loaders' names, since many programs build the same loader anew for each epoch.
    """

    def __init__(self, on_first_loader: Callable[[], None]) -> None:
        self.served: dict[str, Recorder] = {}
        # Why each of the others is local.
        self.local: dict[str, str] = {}
        self._on_first_loader = on_first_loader
        # Of the process that has seen loaders. By its exit it may have left its process group.
        self._pid, self._speaks = 0, True

    def serve(self, name: str, nodes: str) -> Recorder:
        if name not in self.served:
            self._note_loader()
            self.served[name] = Recorder()
            self._say(f"serving {name} from {nodes}")
        return self.served[name]

    def withdraw(self, name: str) -> None:
        """For a loader that goes back to torch. It keeps its line if it has been served at all."""
        if name in self.served and not self.served[name].batches:
            del self.served[name]

    def leave_local(self, name: str, cause: str) -> bool:
        """False if that is known already."""
        if name in self.local:
            return False
        self._note_loader()
        self.local[name] = cause
        return True

    def _note_loader(self) -> None:
        if self._pid != os.getpid():
            self._on_first_loader()
            # Unlike atexit, this also runs at the end of a rank that multiprocessing has forked.
            Finalize(None, self.finish, exitpriority=0)
        self._pid = os.getpid()
        self._speaks = is_first_rank()

    def finish(self) -> None:
        if self._pid != os.getpid():
            return
        for name, recorder in self.served.items():
            stats = LoaderStats(recorder)
            self._say(
                f"{name}: {stats['samples']:,} samples at {stats['samples_per_s']:,.0f}/s, waiting "
                f"{stats['wait_share']:.0%}. {stats.verdict}"
            )
        if not self.served:
            self._say("no loader was served.")
        for name, cause in self.local.items():
            self._say(f"{name} stayed on this machine: {cause}")
        self._pid = 0

    def _say(self, text: str) -> None:
        if self._speaks:
            print(f"rpcloader: {plain(text)}", file=sys.stderr, flush=True)
