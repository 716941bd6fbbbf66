"""The folder through which a pool's members, its manager and its jobs talk.

    members/NAME       a member's MemberReport, written again at every beat
    nodes/             the announce folder, which the manager keeps
    manager-N/         made by the member that starts the Nth manager. Only one mkdir succeeds.
        spec, state    what the pool is to be, and the manager's ManagerState
        beat           the manager's process, written again at every beat
        log, ...       and whatever its provider keeps

Files are written in place and opened anew for each read, which is when NFS shows another machine's
changes. A reader that meets a half-written one takes it as no news.
"""

import contextlib
import functools
import hashlib
import os
import re
import shutil
import socket
import time
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from rpcloader.elastic.load import Totals
from rpcloader.elastic.pace import Pace
from rpcloader.elastic.policy import LogLine, SupplyProblem, TrackRecord
from rpcloader.net.addresses import Login
from rpcloader.system.processes import start_of

_ROOT_VARIABLE = "RPCLOADER_ANNOUNCE_ROOT"
_RUN_VARIABLE = "RPCLOADER_RUN_ID"
_POOL_NAME = re.compile(r"pool-[0-9a-f]{16}")
_MANAGER_NAME = re.compile(r"manager-([0-9]+)")
_ABANDONED_AFTER_S = 86400.0

Record = TypeVar("Record")


class PoolOrder(msgspec.Struct, frozen=True):
    """What the user has asked for."""

    # A key of PROVIDER_KINDS.
    provider: Literal["slurm", "ray", "ssh"]
    max_nodes: int
    sbatch_flags: tuple[str, ...] = ()
    cpus: int = 0
    launcher_flags: tuple[str, ...] = ()
    # The command that a SLURM job's launcher runs inside.
    wrap: tuple[str, ...] = ()
    # The nodes' Python, if the user has named one.
    python: str = ""
    hosts: tuple[Login, ...] = ()
    # The absolute paths that are copied to the ssh hosts.
    sync: tuple[str, ...] = ()


class Spec(msgspec.Struct, frozen=True):
    """All that a manager is told."""

    order: PoolOrder
    min_nodes: int
    key_file: str
    launcher_flags: tuple[str, ...]
    pace: Pace
    # No other pool's jobs have this name, so cancelling by it is safe.
    job_name: str = ""
    ray_address: str = "auto"
    # The `runtime_env` of the trainer's Ray job, as JSON.
    ray_environment: str = "{}"
    # Whether other nodes serve beside the pool's own.
    has_other_nodes: bool = False
    # A digest of the synced files. A member that has seen other files must get other copies.
    data_version: str = ""
    # How far the pool's earlier managers have got.
    track_record: TrackRecord = TrackRecord.NONE


class Process(msgspec.Struct, frozen=True):
    """Lets another process on the same machine see at once that this one has died."""

    machine: str
    pid: int
    started: str

    @classmethod
    def own(cls) -> "Process":
        return cls(_machine(), os.getpid(), start_of(os.getpid()))

    def is_on_this_machine(self) -> bool:
        return self.machine == _machine()

    def has_died(self) -> bool:
        return self.is_on_this_machine() and self.started != start_of(self.pid)


class MemberReport(msgspec.Struct):
    process: Process
    totals: Totals
    # The nodes that serve this member, and the reason for each node that can't.
    ready: list[str]
    troubles: dict[str, str]


class ManagerState(msgspec.Struct):
    # The members that the manager knows, oldest first. The first logs the manager's lines.
    members: list[str]
    problem: SupplyProblem | None
    # The manager's latest lines, and how many there have been in all.
    lines: list[LogLine]
    line_count: int
    track_record: TrackRecord


class Clock:
    """Tells how long other processes have been silent, by watching their files change.

    A file's time is only compared with its earlier time, never with a clock, because some file
    systems stamp it by the writer's. Time in which this process could not write its own file
    doesn't count, since the others most likely could not write theirs either.
    """

    def __init__(self, path: Path, silence_s: float) -> None:
        self._path, self._outage_s = path, silence_s / 4
        self.now = self._back_at = time.monotonic()
        # Each watched file's last stamp, and when this process first saw that stamp.
        self._seen: dict[Path, tuple[float | None, float]] = {}

    def tick(self, record: object) -> None:
        write(self._path, record)
        now = time.monotonic()
        if now > self.now + self._outage_s:
            self._back_at = now
        self.now = now

    def silent_s(self, path: Path, stamp: float | None) -> float:
        """How long `path` has had this modification time. None stands for a missing file."""
        if path not in self._seen or self._seen[path][0] != stamp:
            self._seen[path] = stamp, self.now
        return self.now - max(self._seen[path][1], self._back_at)


class PoolFolder:
    """One pool's folder. It keeps no state of its own, since other processes change it."""

    def __init__(self, path: Path) -> None:
        self.path, self.members, self.nodes = path, path / "members", path / "nodes"

    @classmethod
    def of(cls, spec: Spec) -> "PoolFolder":
        """Returns a folder that all ranks of one run share, if they ask for the same pool."""
        root = os.environ.get(_ROOT_VARIABLE) or "~/.cache/rpcloader"
        # An ssh tunnel serves only the machine that has opened it, so each has its own manager.
        machine = _machine() if spec.order.provider == "ssh" else ""
        asked = spec.order, spec.min_nodes, spec.key_file, spec.launcher_flags, spec.data_version
        identity = msgspec.json.encode([_run_id(), machine, *asked])
        name = f"pool-{hashlib.sha256(identity).hexdigest()[:16]}"
        return cls(Path(root).expanduser().absolute() / name)

    def create(self) -> None:
        # Whoever could write here could tell a manager what to submit.
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self.path.stat().st_uid != os.getuid():
            raise PermissionError(f"{self.path} belongs to another user")
        self.members.mkdir(exist_ok=True)
        self.nodes.mkdir(exist_ok=True)

    def managers(self) -> list[Path]:
        """Lists the managers' folders, oldest first. Only the last manager may run."""
        found = (_MANAGER_NAME.fullmatch(name) for name in names_in(self.path))
        return [self.path / f"manager-{n}" for n in sorted(int(m[1]) for m in found if m)]

    def claim_after(self, last: Path | None) -> Path | None:
        """Makes the next manager's folder. Returns None if another member has just made it."""
        number = int(last.name.rpartition("-")[2]) + 1 if last else 1
        try:
            (path := self.path / f"manager-{number}").mkdir()
        except FileExistsError:
            return None
        return path

    def withdraw_nodes(self) -> None:
        """Removes the announcements that a dead manager has left."""
        for name in names_in(self.nodes):
            (self.nodes / name).unlink(missing_ok=True)

    def remove_if_empty(self) -> None:
        for path in (self.members, self.nodes, self.path):
            try:
                path.rmdir()
            except FileNotFoundError:
                continue
            except OSError:
                return  # Someone still uses the pool, or does so again.

    def sweep_neighbours(self, now: float) -> None:
        """Removes the folders of pools whose every process was killed at once, long ago."""
        for name in filter(_POOL_NAME.fullmatch, names_in(self.path.parent)):
            other = self.path.with_name(name)
            with contextlib.suppress(OSError):  # The folder is another user's, or has just gone.
                touched = max(path.stat().st_mtime for path in (other, *other.glob("*/*")))
                if other.stat().st_uid == os.getuid() and touched < now - _ABANDONED_AFTER_S:
                    shutil.rmtree(other)


def write(path: Path, record: object) -> None:
    path.write_bytes(msgspec.json.encode(record))


def read(path: Path, kind: type[Record]) -> tuple[Record | None, float | None]:
    """Returns the record, or None if it is half written, and the file's time if there is a file."""
    # NFS remembers that a name was missing for 30 s or more, unless the folder is listed again.
    if not os.path.exists(path) and path.name not in names_in(path.parent):
        return None, None
    try:
        with path.open("rb") as file:
            content, written_at = file.read(), os.fstat(file.fileno()).st_mtime
    except FileNotFoundError:
        return None, None
    try:
        return msgspec.json.decode(content, type=kind), written_at
    except msgspec.DecodeError:
        return None, written_at


def remove_manager(manager: Path) -> None:
    """Renames the folder first, since jobs go on making files in it until they have ended."""
    with contextlib.suppress(OSError):  # Another process has removed it, or a later sweep will.
        shutil.rmtree(manager.rename(manager.with_name(f"ended-{os.urandom(4).hex()}")))


def names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []


def manager_is_alive(manager: Path, clock: Clock, silence_s: float) -> bool:
    process, beat_at = read(manager / "beat", Process)
    if beat_at is None and not os.path.exists(manager):  # A new manager has no beat yet.
        return False
    return clock.silent_s(manager, beat_at) < silence_s and not (process and process.has_died())


def _run_id() -> str:
    """The id is kept in the environment, since Lightning's first rank starts the others later."""
    env = os.environ
    if _RUN_VARIABLE not in env:
        if "SLURM_JOB_ID" in env:
            names = ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_RESTART_COUNT")
            parts = [env.get(name, "") for name in names]
        elif "MASTER_ADDR" in env:
            is_loopback = env["MASTER_ADDR"].startswith(("localhost", "127.", "::1"))
            host = socket.gethostname() if is_loopback else env["MASTER_ADDR"]
            parts = [host, env.get("MASTER_PORT", "")]
        else:
            parts = [socket.gethostname(), f"group {os.getpgrp()}"]
        env[_RUN_VARIABLE] = ":".join(parts)
    return env[_RUN_VARIABLE]


@functools.cache
def _machine() -> str:
    """Names this machine's space of process ids. A host name won't do: containers may share one."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {os.readlink('/proc/self/ns/pid')}"
