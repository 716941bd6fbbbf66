"""Tells the user which of the process's loaders are served, and what limits each."""

import logging
import os
import re
import sys
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.util import Finalize

from rpcloader.errors import worded
from rpcloader.system.last_words import LastWords
from rpcloader.system.processes import is_first_rank
from rpcloader.system.text import plain
from rpcloader.trainer.remote_loader.recorder import Recorder
from rpcloader.trainer.remote_loader.stats import LoaderStats
from rpcloader.trainer.remote_loader.verdict import NOTABLE_WAIT_SHARE
from rpcloader.trainer.scheduling.bottleneck import TOLERATED_WAIT_SHARE

logger = logging.getLogger(__name__)

_VERDICT_INTERVAL_S = 60.0
# The summary that a killed process leaves lags behind its batches by at most this long.
_SUMMARY_INTERVAL_S = 1.0
# Some programs make thousands of small loaders, each of another length and so of another name.
_MAX_NAMED_AT_ONCE = 10


class ServedStats(dict[str, LoaderStats]):
    """Each served loader's statistics, by its name. Printed, it shows their tables and verdicts."""

    def __repr__(self) -> str:
        return "\n\n".join(f"{name}\n{stats}" for name, stats in self.items()) or "{}"


class ServingReport:
    """Prints on the first rank's stderr: as a loader starts, while it waits, and at the end.

    It goes by loaders' names, since many programs build the same loader anew for each epoch.
    """

    def __init__(self, on_first_loader: Callable[[], None]) -> None:
        self.served: dict[str, Recorder] = {}
        # The reason for each loader that stays on this machine.
        self.local: dict[str, str] = {}
        self._on_first_loader = on_first_loader
        # The process that has seen loaders, and whether it prints. By its exit it may have left
        # its process group, and could no longer tell its rank.
        self._pid, self._speaks = 0, True
        self._last_words: LastWords | None = None
        self._summary_due_at = 0.0
        # For each loader: when its next verdict is due, and the cause of a wait that was told.
        self._verdict_due_at: dict[str, float] = {}
        self._told: dict[str, str] = {}

    def serve(self, name: str, nodes: str, recorder: Recorder | None = None) -> Recorder:
        """Returns the recorder for the loader's epochs. A RemoteDataLoader brings its own."""
        if name not in self.served:
            self._note_loader()
            self._say(f"serving {name} from {nodes}")
        recorder = self.served[name] = recorder or self.served.get(name) or Recorder()
        if recorder.recent is None:
            recorder.recent = recorder.emptied()
        recorder.listener = partial(self._note_progress, name, recorder.recent)
        return recorder

    def withdraw(self, name: str) -> None:
        """Forgets a loader that goes back to torch, unless it has had batches from the nodes."""
        if name in self.served and not self.served[name].batches:
            del self.served[name]

    def leave_local(self, name: str, cause: str) -> bool:
        """Notes a loader for the summary. Returns False if it has been noted already."""
        if name in self.local:
            return False
        self._note_loader()
        self.local[name] = cause
        self._update_summary()
        return True

    def name_local(self, name: str, cause: str) -> None:
        """Like `leave_local`, and also prints the cause now, for one that deserves no warning."""
        if self.leave_local(name, cause) and len(self.local) <= _MAX_NAMED_AT_ONCE:
            self._say(f"{name} stays on this machine: {cause}")

    def stats(self) -> ServedStats:
        return ServedStats({name: LoaderStats(totals) for name, totals in self.served.items()})

    def finish(self) -> None:
        if self._pid != os.getpid():
            return
        if self._last_words:
            self._last_words.withdraw()
        for recorder in self.served.values():
            recorder.listener = recorder.recent = None
        for line in self._summary():
            self._say(line)
        self._pid = 0

    def _note_loader(self) -> None:
        self._speaks = is_first_rank()
        if self._pid == os.getpid():
            return
        self._pid = os.getpid()
        self._on_first_loader()
        # Unlike atexit, this also runs at the end of a rank that multiprocessing has forked.
        Finalize(None, self.finish, exitpriority=0)
        try:
            self._last_words = LastWords() if self._speaks else None
        except OSError as error:
            logger.warning("rpcloader: a killed trainer will print no summary: %s", error)

    def _note_progress(self, name: str, recent: Recorder, at_end: bool) -> None:
        now = time.monotonic()
        due_at = self._verdict_due_at.setdefault(name, now + _VERDICT_INTERVAL_S)
        if now >= due_at and recent.elapsed_s:
            self._verdict_due_at[name] = now + _VERDICT_INTERVAL_S
            self._tell_verdict(name, LoaderStats(recent))
            recent.reset()
        if at_end or now >= self._summary_due_at:
            self._summary_due_at = now + _SUMMARY_INTERVAL_S
            self._update_summary()

    def _tell_verdict(self, name: str, stats: LoaderStats) -> None:
        """Tells of a notable wait with a new cause, and of the end of a wait that was told."""
        if stats["wait_share"] >= NOTABLE_WAIT_SHARE:
            cause = re.split(r"[:.0-9]", stats.verdict)[0]
        elif stats["wait_share"] <= TOLERATED_WAIT_SHARE:
            cause = ""
        else:
            return  # Without this gap, a wait near one limit would be told every other minute.
        if cause != self._told.get(name, ""):
            self._told[name] = cause
            self._say(
                f"{name} now gives {stats['samples_per_s']:,.0f} samples/s, waiting "
                f"{stats['wait_share']:.0%}. {stats.verdict}"
            )

    def _summary(self) -> list[str]:
        lines = [
            f"{name}: {stats['samples']:,} samples at {stats['samples_per_s']:,.0f}/s, waiting "
            f"{stats['wait_share']:.0%}, start-up {stats['startup_s']:.1f} s. {stats.verdict}"
            for name, stats in self.stats().items()
        ] or ["no loader was served."]
        return lines + [f"{name} stayed on this machine: {why}" for name, why in self.local.items()]

    def _update_summary(self) -> None:
        if self._last_words and self._speaks:
            self._last_words.set("".join(f"{_as_line(line)}\n" for line in self._summary()))

    def _say(self, text: str) -> None:
        if self._speaks:
            print(_as_line(text), file=sys.stderr, flush=True)


def _as_line(text: str) -> str:
    return f"rpcloader: {plain(worded(text))}"
