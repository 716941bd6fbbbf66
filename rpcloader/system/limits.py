"""What this process may use of its machine, given affinity, cgroups, SLURM and ulimits."""

import math
import os
import resource
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_MEMORY_INFO = Path("/proc/meminfo")
_WANTED_DESCRIPTORS = 65536


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []  # The system lacks this controller, so it sets no limit.


def _cgroup_folders(controller: str, root: Path, membership: Path) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and of its ancestors, under cgroup v1 or v2."""
    for entry in _words(membership):
        controllers, _, path = entry.partition(":")[2].partition(":")
        if controllers == "" or controller in controllers.split(","):
            base = root / controllers
            relative = Path(path.lstrip("/"))
            yield from (base / folder for folder in (relative, *relative.parents))


def usable_cpus(root: Path = _CGROUP_ROOT, membership: Path = _OWN_CGROUPS) -> int:
    cpus = len(os.sched_getaffinity(0))
    for folder in _cgroup_folders("cpu", root, membership):
        quota = _words(folder / "cpu.max") or (
            _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        )
        if len(quota) == 2 and quota[0].isdigit():
            cpus = min(cpus, math.ceil(int(quota[0]) / int(quota[1])))
    return max(1, cpus)


def _physical_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def count_in(variable: str) -> int:
    """Returns the whole number in an environment variable, or 0 if the variable holds none."""
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def _slurm_memory() -> int:
    """Returns the SLURM job's memory on this node, or 0 if there is no job or it has all memory."""
    per_cpu = count_in("SLURM_MEM_PER_CPU") * count_in("SLURM_CPUS_ON_NODE")
    return (count_in("SLURM_MEM_PER_NODE") or per_cpu) << 20


def _memory_limits(root: Path, membership: Path) -> Iterator[tuple[int, Path | None]]:
    """Yields each limit below the machine's memory, with the cgroup that counts its use, if any."""
    job_cgroup = None
    for folder in _cgroup_folders("memory", root, membership):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        if limit and limit[0].isdigit() and int(limit[0]) < _physical_memory():
            yield int(limit[0]), folder
        if folder.name == f"job_{os.environ.get('SLURM_JOB_ID')}":
            job_cgroup = folder
    # By default SLURM sets no limit on a job's cgroup, yet gives the rest of the node to others.
    if 0 < (given := _slurm_memory()) < _physical_memory():
        yield given, job_cgroup


def _memory_cgroup(root: Path, membership: Path) -> tuple[int, Path | None]:
    unlimited = _physical_memory(), None
    return min(_memory_limits(root, membership), key=itemgetter(0), default=unlimited)


def _memory_used_in(cgroup: Path) -> int:
    used = _words(cgroup / "memory.current") or _words(cgroup / "memory.usage_in_bytes")
    return int(used[0]) if used else 0


def memory_limit(root: Path = _CGROUP_ROOT, membership: Path = _OWN_CGROUPS) -> int:
    return _memory_cgroup(root, membership)[0]


def memory_used() -> int:
    """Returns the bytes that count against `memory_limit()`, or 0 if the system doesn't say."""
    limit, folder = _memory_cgroup(_CGROUP_ROOT, _OWN_CGROUPS)
    if limit < _physical_memory():
        return _memory_used_in(folder) if folder else 0
    available_kib = _figure(_words(_MEMORY_INFO), "MemAvailable:")
    return 0 if available_kib is None else limit - 1024 * available_kib


def memory_free(root: Path = _CGROUP_ROOT, membership: Path = _OWN_CGROUPS) -> int:
    """Returns how many bytes could still be allocated, if the kernel dropped its cached files."""
    available_kib = _figure(_words(_MEMORY_INFO), "MemAvailable:")
    free = _physical_memory() if available_kib is None else 1024 * available_kib
    for limit, folder in _memory_limits(root, membership):
        if folder is None:
            free = min(free, limit)
            continue
        details = _words(folder / "memory.stat")
        files = sum(
            _figure(details, f"total_{name}") or _figure(details, name) or 0
            for name in ("active_file", "inactive_file")
        )
        free = min(free, limit - _memory_used_in(folder) + files)
    return max(0, free)


def _figure(words: list[str], name: str) -> int | None:
    return int(words[words.index(name) + 1]) if name in words else None


def allow_many_descriptors() -> None:
    """Raises the soft limit on open files. The usual 1,024 lasts for about a hundred workers."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10240 if hard == resource.RLIM_INFINITY else min(hard, _WANTED_DESCRIPTORS)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
