"""Tells a process from a later one that has its id."""

import os
from pathlib import Path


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
