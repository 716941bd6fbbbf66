"""Collects what a forked worker would inherit from this process, its environment above all.

These environment variables leave the trainer, and no others: those that this program has set
itself, those that the user's code names, those that a pool's `env` asks for, and those of the
rank, the time zone and the locale. A pool's `per_node` holds any of them back.
"""

import functools
import locale
import multiprocessing
import os
import re
import sys
import types
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

import torch

from rpcloader.errors import RpcLoaderError
from rpcloader.introspection.bytecode import code_within, names_in
from rpcloader.introspection.object_graph import enclosed
from rpcloader.net.pool_options import Env, PoolOptions
from rpcloader.payload.steps import ProcessSettings, TimeZone, utc_offsets
from rpcloader.torch_compat.ranks import process_group, rank_variables

# These variables say which devices, cores and programs a process may use, and the trainer's values
# would harm a node. They travel only if `env` gives their exact name.
_LAUNCHERS_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "*_NUM_THREADS", "*_MAX_THREADS"),
    *("PATH", "PYTHONPATH", "LD_*", "RPCLOADER_*"),
)
# These variables describe a machine or a job. They also travel if the user's code names them.
_MACHINE_VARIABLES = ("HOME", "HOSTNAME", "TMPDIR", "SLURM_*")
_LOCALE_CATEGORIES = (
    "LC_CTYPE",
    "LC_COLLATE",
    "LC_TIME",
    "LC_NUMERIC",
    "LC_MONETARY",
    "LC_MESSAGES",
)
_LOCALE_VARIABLES = ("LANG", "LANGUAGE", "LC_ALL", *_LOCALE_CATEGORIES)
_VARIABLE_NAME = re.compile(r"(?:\A(?=\w+\Z)|\$\{?)(\w+)")

# This reads os.environb, because on a node copying os.environ would count as reading the rank.
_at_import = {os.fsdecode(name): os.fsdecode(value) for name, value in os.environb.items()}
_SYSTEM_ZONE = "/etc/localtime"
_ZONE_FOLDER = "/usr/share/zoneinfo"


def words_among(constants: Iterable[object]) -> frozenset[str]:
    """Returns what could name an environment variable: a whole string, or a $NAME inside one."""
    texts = (constant for constant in constants if type(constant) is str)
    return frozenset(word for text in texts for word in _VARIABLE_NAME.findall(text))


def words_of(function: types.FunctionType) -> frozenset[str]:
    """Finds such words in a function's code, its defaults, and the variables that it uses."""
    code = function.__code__
    values = [
        *(constant for inner in code_within(code) for constant in inner.co_consts),
        *(function.__globals__.get(name) for name in names_in(code).globals),
        *(value for _, value in enclosed(function)),
        function.__defaults__,
        *(function.__kwdefaults__ or {}).values(),
    ]
    in_tuples = (item for value in values if type(value) is tuple for item in value[:256])
    return words_among([*values, *in_tuples])


def current(named: frozenset[str], options: PoolOptions) -> ProcessSettings:
    """Collects the settings. `named` holds the words in the user's code that could be variables."""
    try:
        folder = os.getcwd()
    except FileNotFoundError:
        folder = None
    # Decoding the environment for each remote call would cost a tenth of that call.
    undecoded = tuple(vars(os.environ)["_data"].items())
    if unset := [name for name in options.required_env if name not in os.environ]:
        raise RpcLoaderError(
            f"this pool was pickled with a value for {', '.join(unset)} in `env`, and a pickle "
            "holds no such values. Set that in this process's environment."
        )
    per_node = options.per_node
    environ = _environment(undecoded, named, options.env, per_node)
    ranks = {
        name: value for name, value in rank_variables().items() if not _matches(name, per_node)
    }
    given = [name for name, value in options.env if value is not None]
    return ProcessSettings(
        environ | ranks,
        folder,
        tuple(sys.argv),
        torch.get_default_dtype(),
        process_group(),
        time_zone=_time_zone() if "TZ" in environ and "TZ" not in given else None,
        locale=_locale(locale.setlocale(locale.LC_ALL)) if _sends_locale(per_node) else (),
    )


@functools.lru_cache(maxsize=16)
def _environment(
    undecoded: tuple[tuple[bytes, bytes], ...],
    named: frozenset[str],
    env: Env,
    per_node: tuple[str, ...],
) -> dict[str, str | None]:
    """Returns the variables that replace a node's own."""
    now = {os.fsdecode(name): os.fsdecode(value) for name, value in undecoded}
    at_start = _environment_at_start()
    patterns = [name for name, value in env if value is None]

    def is_sent(name: str) -> bool:
        if name in now and name in patterns:
            return True
        if _matches(name, _LAUNCHERS_VARIABLES):
            return False
        if _matches(name, _MACHINE_VARIABLES) and name not in named:
            return False
        is_wanted = name in now and (name in named or _matches(name, patterns))
        return is_wanted or now.get(name) != at_start.get(name)

    names = {"TZ", *filter(is_sent, {*now, *at_start})}
    names = (
        names.union(_LOCALE_VARIABLES)
        if _sends_locale(per_node)
        else names.difference(_LOCALE_VARIABLES)
    )
    environ = {name: now.get(name) for name in sorted(names) if not _matches(name, per_node)}
    return environ | {name: value for name, value in env if value is not None}


@functools.lru_cache(maxsize=16)
def _sends_locale(per_node: tuple[str, ...]) -> bool:
    """Whether the locale is sent. Its variables override one another, so all go or none does."""
    return not any(_matches(name, per_node) for name in _LOCALE_VARIABLES)


@functools.lru_cache(maxsize=4)
def _locale(_all_categories: str) -> tuple[tuple[str, str], ...]:
    """Returns each category's locale. The argument only serves as the cache's key."""
    names = {name: locale.setlocale(getattr(locale, name)) for name in _LOCALE_CATEGORIES}
    if sys.flags.utf8_mode:  # A node can't enter UTF-8 mode, but can have the same encoding.
        names["LC_CTYPE"] = "C.UTF-8"
    return tuple(names.items())


def _matches(name: str, patterns: tuple[str, ...] | list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


@functools.cache
def _environment_at_start() -> Mapping[str, str]:
    """Returns the environment that the program was started with, before any change of its own.

    A rank that the program has started inherits those changes, so it asks its parent.
    """
    parent = multiprocessing.parent_process()
    first = parent.pid if parent else os.getppid() if _parent_runs_this_script() else os.getpid()
    entries = (entry.partition("=") for entry in _process_file(first, "environ"))
    found = {name: value for name, equals, value in entries if equals}
    # setproctitle wipes /proc's copy, and every variable would then look as if the script had set
    # it.
    return found or _at_import


def _parent_runs_this_script() -> bool:
    """Whether the parent is another rank, as with Lightning, whose first rank starts the others."""
    theirs, ours = (_process_file(pid, "cmdline")[1:] for pid in (os.getppid(), os.getpid()))
    return bool(ours) and list(map(os.path.basename, theirs)) == list(map(os.path.basename, ours))


def _process_file(pid: int | None, name: str) -> list[str]:
    try:
        return os.fsdecode(Path(f"/proc/{pid}/{name}").read_bytes()).split("\0")[:-1]
    except OSError:
        return []  # The process has ended, or is another user's.


def _time_zone() -> TimeZone:
    return TimeZone(utc_offsets(), _other_zone_names(os.environ.get("TZ")))


@functools.lru_cache(maxsize=4)
def _other_zone_names(variable: str | None) -> tuple[str, ...]:
    """Returns names for a node to try. The system's zone is one, as $TZ needs a time.tzset()."""
    named = _rule_in(os.path.join(_ZONE_FOLDER, variable.lstrip(":"))) if variable else ""
    system = os.path.realpath(_SYSTEM_ZONE).partition("/zoneinfo/")[2]
    return tuple(filter(None, (named, system, _rule_in(_SYSTEM_ZONE), "UTC0")))


def _rule_in(path: str) -> str:
    """Returns the rule at the end of a zone's file, in the form of $TZ: CET-1CEST,M3.5.0,..."""
    try:
        contents = Path(path).read_bytes()
    except OSError:
        return ""  # $TZ is a rule itself, or the system has no zone.
    has_rule = contents.startswith(b"TZif") and contents.endswith(b"\n")
    return contents.split(b"\n")[-2].decode(errors="replace") if has_rule else ""
