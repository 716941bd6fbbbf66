"""Checks what a user asks of each kind of pool, for the classes and for `rpcloader run`."""

import importlib.util
import os
from collections.abc import Iterable

from rpcloader.elastic.folder import PoolOrder
from rpcloader.elastic.providers.sbatch_flags import parse_sbatch_flags
from rpcloader.elastic.ssh import commands, packages
from rpcloader.net.addresses import MAX_NODES, MAX_WORKERS, parse_logins
from rpcloader.node.arguments import check_flags_for_pool
from rpcloader.system.text import split_words

Words = str | Iterable[str]
PathText = str | os.PathLike[str]


def slurm_order(
    sbatch_flags: Words,
    max_nodes: int,
    launcher_flags: Words,
    interface: str | None,
    wrap: Words,
    python: PathText | None,
) -> PoolOrder:
    return PoolOrder(
        "slurm",
        _count("max_nodes", max_nodes, MAX_NODES),
        sbatch_flags=parse_sbatch_flags(sbatch_flags),
        launcher_flags=_launcher_flags(launcher_flags, interface),
        wrap=split_words(wrap, "wrap", "'apptainer exec image.sif'"),
        python=os.path.expanduser(python or ""),
    )


def ray_order(cpus: int, max_nodes: int, launcher_flags: Words, interface: str | None) -> PoolOrder:
    order = PoolOrder(
        "ray",
        _count("max_nodes", max_nodes, MAX_NODES),
        cpus=_count("cpus", cpus, MAX_WORKERS),
        launcher_flags=_launcher_flags(launcher_flags, interface),
    )
    if importlib.util.find_spec("ray") is None:
        raise ImportError("RayPool needs Ray. Install it with: pip install 'rpcloader[ray]'")
    return order


def ssh_order(
    hosts: Words,
    sync: PathText | Iterable[PathText],
    python: PathText | None,
    launcher_flags: Words,
) -> PoolOrder:
    logins = parse_logins(hosts)
    paths = [sync] if isinstance(sync, str | os.PathLike) else sync
    order = PoolOrder(
        "ssh",
        len(logins),
        launcher_flags=_launcher_flags(launcher_flags, None),
        python=os.fspath(python or ""),
        hosts=logins,
        sync=tuple(dict.fromkeys(map(_path_to_sync, paths))),
    )
    commands.check_tools()
    if not (python or packages.find_uv()):
        raise ImportError(
            "making the hosts' environments needs uv. Install it with: pip install uv. Or name a "
            "Python that the hosts have with --python."
        )
    return order


def _path_to_sync(given: PathText) -> str:
    if not os.fspath(given):  # The likely cause is an unset shell variable.
        raise ValueError("a path to sync is empty; write . for the working folder")
    path = os.path.abspath(os.path.expanduser(given))
    if not (os.path.isdir(path) or os.path.isfile(path)):
        raise ValueError(
            f"there is no file or folder {path!r} to sync. Give one path at a time, and make a "
            "folder beforehand if the program is to fill it."
        )
    return path


def _count(name: str, value: object, most: int) -> int:
    if type(value) is not int or not 1 <= value <= most:
        raise ValueError(f"{name} must be a whole number from 1 to {most}, not {value!r}")
    return value


def _launcher_flags(given: Words, interface: str | None) -> tuple[str, ...]:
    flags = split_words(given, "the launcher flags", "'--cache-dir /local/cache'")
    if interface is not None:
        flags += (f"--interface={interface}",)
    check_flags_for_pool(flags)
    return flags
