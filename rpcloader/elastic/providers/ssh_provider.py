"""The Provider for hosts that ssh reaches. A job is one host, and bears its name.

No queue decides when such a job starts, so each has a thread that prepares its host and starts it
again after any failure. Meanwhile the job counts as queued, and no host holds up another.
"""

import logging
import secrets
import threading
import time
from collections.abc import Collection
from pathlib import Path

from rpcloader.elastic.folder import Spec
from rpcloader.elastic.policy import TrackRecord
from rpcloader.elastic.provider import FinalError, Job, JobStage, PassingError, ProviderError
from rpcloader.elastic.ssh.changes import SyncedFiles
from rpcloader.elastic.ssh.on_host.agent import Instructions
from rpcloader.elastic.ssh.session import CLOSE_WAIT_S, HostSession, instructions
from rpcloader.net.addresses import Login
from rpcloader.system.rate_limit import doubled_pause
from rpcloader.system.text import plain

logger = logging.getLogger(__name__)

# The pause between two looks at the synced files is at least this many times as long as one takes.
_REST_FACTOR = 50


class _HostKeeper:
    """Keeps one host serving until it is stopped. The manager's thread only reads its fields."""

    def __init__(self, login: Login, spec: Spec, told: Instructions) -> None:
        self.job = Job(JobStage.QUEUED, "ssh is connecting")
        self.has_served = False
        # Why the host's last attempt failed, if trying again is unlikely to help.
        self.fault = ""
        self._login, self._spec, self._told = login, spec, told
        self._stopped = threading.Event()
        self._warnings: set[str] = set()
        self._session = HostSession(login, spec.pace, self._say)
        threading.Thread(target=self._run, daemon=True).start()

    def _say(self, text: str, is_warning: bool) -> None:
        if not is_warning:
            self.job = Job(JobStage.QUEUED, text)
            logger.info("%s: %s", self._login, text)
        elif text not in self._warnings:  # Each attempt would repeat the warning.
            self._warnings.add(text)
            logger.warning("%s: %s", self._login, text)

    def _run(self) -> None:
        pace, pause_s = self._spec.pace, 0.0
        while not self._stopped.is_set():
            listening_since = None
            try:
                # Each attempt has a new name, as a lost connection's agent may live on for a while.
                told = self._told._replace(name=f"pool-{secrets.token_hex(4)}")
                address = self._session.start(told, self._spec.order.python)
                logger.info("%s: serving at %s", self._login, address)
                self.job, listening_since = Job(JobStage.RUNNING, address=address), time.monotonic()
                self.has_served = True
                self._session.wait()
            except Exception as error:
                if self._stopped.is_set():
                    return
                text = str(error) if isinstance(error, ProviderError) else repr(error)
                self.job = Job(JobStage.QUEUED, text)
                self.fault = "" if isinstance(error, PassingError) else text
                if listening_since and time.monotonic() > listening_since + pace.proof_s:
                    pause_s = 0.0
                    self._warnings.clear()
                self._say(f"{text}\nIt is tried again for as long as the pool is open.", True)
            finally:
                self._session.close()
            pause_s = doubled_pause(pause_s, pace.beat_s, pace.patience_s)
            self._session = HostSession(self._login, pace, self._say)
            self._stopped.wait(pause_s)

    def stop(self) -> HostSession:
        """Returns the session, which the caller must close."""
        self._stopped.set()
        session = self._session
        session.interrupt()
        return session


def _warn_of_change(paths: Collection[str], pause_s: float) -> None:
    """Warns of a changed file. A loader raises at its next epoch, but single calls never check."""
    began_at = time.monotonic()
    files = SyncedFiles(paths, uses_inotify=False)
    pause_s = max(pause_s, _REST_FACTOR * (time.monotonic() - began_at))
    changed = None
    while not changed:
        time.sleep(pause_s)
        changed = files.change()
    logger.warning(
        "%s has changed since the pool started, and hosts that are serving still have the old "
        "files. No loader can start another epoch on this pool.",
        plain(changed),
    )


class SshProvider:
    """A pool's hosts. Their launchers end with the manager, even if it is killed."""

    def __init__(self, spec: Spec, manager: Path) -> None:
        self._spec = spec
        self._keepers: dict[str, _HostKeeper] = {}
        # The hosts that have no job, in the order in which they get one.
        self._idle = list(spec.order.hosts)
        self._may_give_up = not spec.has_other_nodes and spec.track_record < TrackRecord.WORKED
        if spec.order.sync:
            arguments = spec.order.sync, spec.pace.calm_poll_s
            threading.Thread(target=_warn_of_change, args=arguments, daemon=True).start()
        self._told = instructions(
            "", spec.key_file, spec.launcher_flags, spec.order.sync, spec.pace, stays=False
        )

    def submit(self) -> str:
        login = self._idle.pop(0)
        self._keepers[str(login)] = _HostKeeper(login, self._spec, self._told)
        return str(login)

    def jobs(self, now: float, in_doubt: bool) -> dict[str, Job]:
        faults = {name: keeper.fault for name, keeper in self._keepers.items()}
        self._may_give_up &= not any(keeper.has_served for keeper in self._keepers.values())
        if self._may_give_up and not self._idle and all(faults.values()):
            listing = "\n".join(f"{name}: {fault}" for name, fault in faults.items())
            raise FinalError(f"no host can serve.\n{listing}")
        return {name: keeper.job for name, keeper in self._keepers.items()}

    def release(self, ids: Collection[str]) -> None:
        sessions = [self._keepers.pop(name).stop() for name in ids]
        self._idle += [login for login in self._spec.order.hosts if str(login) in ids]
        deadline = time.monotonic() + CLOSE_WAIT_S
        for session in sessions:
            session.close(max(0.0, deadline - time.monotonic()))

    def close(self) -> None:
        self.release(list(self._keepers))
