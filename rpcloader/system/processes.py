"""Facts about processes: whether one is still there, what it has open, and whether it is rank 0."""

import contextlib
import os
import sys
from pathlib import Path

_NOT_FILES = ("/proc/", "/memfd:", "/dev/null")


def start_of(pid: int) -> str:
    """Empty for one that has ended. A reused id has another start."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return ""
    return "" if fields[0] == b"Z" else fields[19].decode()


def is_present(pid: int) -> bool:
    """True until the process has exited and its parent has reaped it."""
    return os.path.exists(f"/proc/{pid}")


def open_files(pid: int) -> set[str] | None:
    """The paths of those that others could open too. None if the process can't be looked into."""
    folder, paths = f"/proc/{pid}/fd", set()
    try:
        descriptors = os.listdir(folder)
    except OSError:
        return None
    for descriptor in descriptors:
        with contextlib.suppress(OSError):  # It has been closed since.
            paths.add(os.readlink(f"{folder}/{descriptor}"))
    return {path for path in paths if path[0] == "/" and not path.startswith(_NOT_FILES)}


def is_first_rank() -> bool:
    """By the process group if there is one, or else by what torchrun or srun has said."""
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return bool(dist.get_rank() == 0)
    return (os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or "0") == "0"
