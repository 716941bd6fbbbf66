"""A pool's options: how they are checked, and how their secrets are kept out of pickles."""

import os
import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from multiprocessing import context
from pathlib import Path
from typing import Any, Literal

from rpcloader.net.addresses import WorkerList
from rpcloader.stored_names import stable_name
from rpcloader.system.text import number_in

CompressOption = Literal["auto"] | bool
# Each pair is a variable's name and value, or a name or pattern and None for the trainer's values.
Env = tuple[tuple[str, str | None], ...]
DEFAULT_CONNECT_TIMEOUT_S = 60.0
_CONNECT_TIMEOUT_VARIABLE = "RPCLOADER_CONNECT_TIMEOUT"
_PER_NODE_NAME = re.compile(r"[\w*?]+|\w+(\.[\w ]+)+")
# A node looks for silent trainers twice a second.
_MIN_NODE_TIMEOUT_S = 0.5
# The random token by which this process's pickles refer to each `env` that gives values.
_env_tokens: dict[Env, str] = {}


def default_connect_timeout() -> float:
    text = os.environ.get(_CONNECT_TIMEOUT_VARIABLE)
    if text is None:
        return DEFAULT_CONNECT_TIMEOUT_S
    seconds = number_in(text)
    if not seconds > 0:
        raise ValueError(
            f"${_CONNECT_TIMEOUT_VARIABLE} is {text!r}; set it to seconds above 0, or to inf"
        )
    return seconds


@stable_name
@dataclass(frozen=True)
class PoolOptions:
    """WorkerPool's options. It is hashable, so that equal pools can be shared."""

    key_file: Path
    # None encrypts, except to a node that the pool itself has started on this machine.
    encrypt: bool | None = None
    compress: CompressOption = "auto"
    min_nodes: int = 1
    connect_timeout: float = DEFAULT_CONNECT_TIMEOUT_S
    node_timeout: float = 15.0
    max_buffer_bytes: int = 2 << 30
    max_message_bytes: int = 4 << 30
    # Modules to send besides those found, or None to send no source at all.
    ship: tuple[str, ...] | None = ()
    env: Env = field(default=(), repr=False)
    setup: Callable[[], object] | None = None
    verify: bool = True
    forward_output: bool = True
    # The globals (names with a dot) and environment variables that keep each node's own value.
    per_node: tuple[str, ...] = ()
    # The variables whose values were left out when the pool was pickled. This process must set
    # them.
    required_env: tuple[str, ...] = ()
    fast_paths: bool = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Before `per_node` existed, encrypt=False was the default and not a user's choice.
        is_old_default = "per_node" not in state and not state["encrypt"]
        vars(self).update(state, encrypt=None if is_old_default else state["encrypt"])

    def check_min_nodes(self, workers: WorkerList | None, own_nodes: int = 0) -> None:
        """`own_nodes` is the most nodes that the pool may get for itself, beside `workers`."""
        named = len(workers.addresses) + bool(workers.local or workers.inline) if workers else 0
        most = named + own_nodes or 1
        if self.min_nodes > most and not (workers and workers.may_grow):
            limit = "there can be" if own_nodes else "`workers` names"
            raise ValueError(f"min_nodes is {self.min_nodes}, but {limit} only {most}")

    def __post_init__(self) -> None:
        if not isinstance(self.encrypt, bool | None):
            raise ValueError(f"encrypt must be None, True or False, not {self.encrypt!r}")
        if self.compress != "auto" and not isinstance(self.compress, bool):
            raise ValueError(f"compress must be 'auto', True or False, not {self.compress!r}")
        for name in self.per_node:
            if not isinstance(name, str) or not _PER_NODE_NAME.fullmatch(name):
                raise ValueError(
                    f"per_node has {name!r}. Give globals with their module, as in "
                    '"config.ROOT", and environment variables, as in "SCRATCH" or "SLURM_*".'
                )
            if name in dict(self.env):
                raise ValueError(f"{name!r} is in both env and per_node; leave it out of one")
        if self.setup is not None and not callable(self.setup):
            raise TypeError(f"setup must be a function of no arguments, not {self.setup!r}")
        for name, least in (
            ("min_nodes", 1),
            ("connect_timeout", 1e-3),
            ("node_timeout", _MIN_NODE_TIMEOUT_S),
            ("max_buffer_bytes", 0),
            ("max_message_bytes", 1),
        ):
            value = getattr(self, name)
            if not isinstance(value, int | float) or not value >= least:
                raise ValueError(f"{name} must be a number of at least {least:g}, not {value!r}")


def is_for_a_child_process() -> bool:
    """Returns whether multiprocessing is pickling a child's arguments, which it never stores."""
    return context.get_spawning_popen() is not None


def without_env_values(options: PoolOptions) -> tuple[PoolOptions, str | None]:
    """Returns the options for a pickle, without the values in `env`, which may be secrets.

    Also returns a token by which this process and its forks can find those values again.
    """
    given = tuple(name for name, value in options.env if value is not None)
    if not given or is_for_a_child_process():
        return options, None
    token = _env_tokens.setdefault(options.env, uuid.uuid4().hex)
    names = tuple((name, None) for name, _ in options.env)
    return replace(options, env=names, required_env=given), token


def with_env_values(options: PoolOptions, token: str | None) -> PoolOptions:
    env = next((env for env, known in list(_env_tokens.items()) if known == token), None)
    return options if env is None else replace(options, env=env, required_env=())
