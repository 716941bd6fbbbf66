"""Collects what a forked worker would inherit from this process, its environment above all.

Three kinds of environment variable leave the trainer, and no others: those that this program has
set itself, those that the user's code names, and those that a pool's `env` asks for.
"""

import functools
import multiprocessing
import os
import sys
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path

import torch

from rpcloader.net.pool_options import Env
from rpcloader.payload.steps import ProcessSettings
from rpcloader.torch_compat.ranks import process_group, rank_variables

# These describe a machine, so they travel only if `env` gives their exact name.
MACHINE_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "*_NUM_THREADS", "*_MAX_THREADS"),
    *("HOME", "HOSTNAME", "TMPDIR", "PATH", "PYTHONPATH", "LD_*", "SLURM_*", "RPCLOADER_*"),
)

# Not from os.environ, where on a node a copy would count as reading the rank.
_at_import = {os.fsdecode(name): os.fsdecode(value) for name, value in os.environb.items()}


def current(named: frozenset[str], env: Env) -> ProcessSettings:
    """`named` holds the words in the user's code that could be a variable's name."""
    try:
        folder = os.getcwd()
    except FileNotFoundError:
        folder = None
    # Decoding the environment for each remote call would cost a tenth of that call.
    undecoded = tuple(vars(os.environ)["_data"].items())
    environ, defaults = _environment(undecoded, named, env)
    return ProcessSettings(
        environ | rank_variables(),
        folder,
        tuple(sys.argv),
        torch.get_default_dtype(),
        process_group(),
        defaults,
    )


@functools.lru_cache(maxsize=16)
def _environment(
    undecoded: tuple[tuple[bytes, bytes], ...], named: frozenset[str], env: Env
) -> tuple[dict[str, str | None], tuple[tuple[str, str], ...]]:
    """The variables that replace a node's own, and those for a node that lacks them."""
    now = {os.fsdecode(name): os.fsdecode(value) for name, value in undecoded}
    at_start = _environment_at_start()
    movable = sorted(name for name in {*now, *at_start} if not _matches(name, MACHINE_VARIABLES))
    patterns = [name for name, value in env if value is None]
    environ = {
        name: now.get(name)
        for name in movable
        if now.get(name) != at_start.get(name) or (name in now and _matches(name, patterns))
    }
    environ |= {name: now[name] for name in patterns if name in now}
    environ |= {name: value for name, value in env if value is not None}
    defaults = (name for name in movable if name in named and name in now and name not in environ)
    return environ, tuple((name, now[name]) for name in defaults)


def _matches(name: str, patterns: tuple[str, ...] | list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


@functools.cache
def _environment_at_start() -> Mapping[str, str]:
    """As the program was given it. A rank that it started has inherited its changes."""
    parent = multiprocessing.parent_process()
    first = parent.pid if parent else os.getppid() if _parent_runs_this_script() else os.getpid()
    entries = (entry.partition("=") for entry in _process_file(first, "environ"))
    found = {name: value for name, equals, value in entries if equals}
    # setproctitle wipes that file, and everything would then look as if the script had set it.
    return found or _at_import


def _parent_runs_this_script() -> bool:
    """As with Lightning, whose first rank starts the others."""
    theirs, ours = (_process_file(pid, "cmdline")[1:] for pid in (os.getppid(), os.getpid()))
    return bool(ours) and list(map(os.path.basename, theirs)) == list(map(os.path.basename, ours))


def _process_file(pid: int | None, name: str) -> list[str]:
    try:
        return os.fsdecode(Path(f"/proc/{pid}/{name}").read_bytes()).split("\0")[:-1]
    except OSError:
        return []  # It has ended, or is another user's.
