"""`python -m ...view PLAN COMMAND...`: runs a command that sees copies at other paths.

The command gets a mount namespace of its own, so nothing changes for any other process, and
nothing is written to the host's disks. With no arguments, this only tests for permission.

A copy's path may lead through folders that the host lacks, and that we may not make. The last
folder that does exist is then covered with one in memory, which shows the same entries and can
take more.
"""

import contextlib
import ctypes
import json
import os
import sys
from pathlib import Path

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_BIND, _MS_REC, _MS_SLAVE = 0x1000, 0x4000, 0x80000
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int, what: str) -> None:
    if result:
        raise OSError(ctypes.get_errno(), f"{what}: {os.strerror(ctypes.get_errno())}")


def _mount(source: str | Path, target: str | Path, flags: int, kind: bytes | None = None) -> None:
    paths = os.fsencode(source), os.fsencode(target)
    _check(_libc.mount(*paths, kind, ctypes.c_ulong(flags), None), f"mounting {target}")


def _enter_namespace() -> None:
    user, group = os.geteuid(), os.getegid()
    if _libc.unshare(_CLONE_NEWNS):  # Only root may do without a user namespace.
        _check(_libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNS), "unshare")
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    # The host's later mounts still arrive here, and ours never leave.
    _mount("none", "/", _MS_REC | _MS_SLAVE)


def _create(path: Path, is_folder: bool) -> None:
    if is_folder:
        path.mkdir()
    else:
        path.touch()


class _Paths:
    """Makes paths exist in this namespace alone."""

    def __init__(self, needed: list[Path]) -> None:
        """`needed` must stay in sight, also below a folder that can be entered but not listed."""
        self._needed = needed
        self._own_devices: set[int] = set()

    def make(self, path: Path, is_folder: bool) -> None:
        here = Path("/")
        for depth, name in enumerate(path.parts[1:], start=2):
            wants_folder = is_folder or depth < len(path.parts)
            if not (os.path.isdir if wants_folder else os.path.isfile)(here / name):
                if here.stat().st_dev not in self._own_devices or os.path.lexists(here / name):
                    self._cover(here, leave_out=name)
                _create(here / name, wants_folder)
            here = (here / name).resolve()

    def _cover(self, folder: Path, leave_out: str) -> None:
        below = (path.relative_to(folder) for path in self._needed if folder in path.parents)
        names = {path.parts[0] for path in below}
        with contextlib.suppress(PermissionError):  # A folder such as /root then looks empty.
            names.update(os.listdir(folder))
        descriptor = os.open(folder, os.O_PATH)
        old = Path(f"/proc/self/fd/{descriptor}")
        _mount("rpcloader", folder, 0, b"tmpfs")
        # A mount on the root is reached only through "..", until it is made the root.
        new = folder if folder.parts[1:] else Path("/..")
        self._own_devices.add(new.stat().st_dev)
        for name in names - {leave_out}:
            # An entry may have gone since the listing, or be closed to this user.
            with contextlib.suppress(FileNotFoundError, PermissionError):
                if (old / name).is_symlink():
                    (new / name).symlink_to(os.readlink(old / name))
                else:
                    _create(new / name, (old / name).is_dir())
                    _mount(old / name, new / name, _MS_BIND | _MS_REC)
        if new != folder:
            os.chroot(new)
        os.close(descriptor)


def main(arguments: list[str]) -> None:
    _enter_namespace()
    if not arguments:
        return
    plan, command = json.loads(arguments[0]), arguments[1:]
    paths = _Paths([Path(path) for path in plan["needed"]])
    for target, copy in sorted(plan["copies"].items()):  # A folder comes before what is in it.
        paths.make(Path(target), os.path.isdir(copy))
        _mount(copy, target, _MS_BIND)
    paths.make(Path(plan["folder"]), is_folder=True)
    os.chdir(plan["folder"])
    os.execv(command[0], command)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except OSError as error:
        sys.exit(str(error))
