"""Facts about processes: whether one is still there, what it has open, and whether it is rank 0."""

import contextlib
import os
import sys
from pathlib import Path

_NOT_FILES = ("/proc/", "/memfd:", "/dev/null")


def start_of(pid: int) -> str:
    """Returns when the process started, which tells it from a later one with the same id.

    The result is empty if the process has ended.
    """
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return ""
    return "" if fields[0] == b"Z" else fields[19].decode()


def is_present(pid: int) -> bool:
    """Returns True until the process has exited and its parent has reaped it."""
    return os.path.exists(f"/proc/{pid}")


def open_files(pid: int) -> set[str] | None:
    """Returns the process's open files that others could open too, or None if /proc won't say."""
    folder, paths = f"/proc/{pid}/fd", set()
    try:
        descriptors = os.listdir(folder)
    except OSError:
        return None
    for descriptor in descriptors:
        with contextlib.suppress(OSError):  # The descriptor was closed after the listing.
            paths.add(os.readlink(f"{folder}/{descriptor}"))
    return {path for path in paths if path[0] == "/" and not path.startswith(_NOT_FILES)}


def is_first_rank() -> bool:
    """Asks the process group if there is one, and otherwise torchrun's or srun's variables."""
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return bool(dist.get_rank() == 0)
    return (os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or "0") == "0"
