"""Keeps the values that a pool's `env` gives out of its pickles, since they may be secrets."""

import uuid
from dataclasses import replace
from multiprocessing import context

from rpcloader.net.pool_options import Env, PoolOptions

# The random name under which this process's pickles refer to each `env` that gives values.
_env_tokens: dict[Env, str] = {}


def is_for_a_child_process() -> bool:
    """Whether multiprocessing is pickling a new process's arguments, which it never stores."""
    return context.get_spawning_popen() is not None


def without_env_values(options: PoolOptions) -> tuple[PoolOptions, str | None]:
    """Also returns a token, by which this process and its forks find the values again."""
    given = tuple(name for name, value in options.env if value is not None)
    if not given or is_for_a_child_process():
        return options, None
    token = _env_tokens.setdefault(options.env, uuid.uuid4().hex)
    names = tuple((name, None) for name, _ in options.env)
    return replace(options, env=names, required_env=given), token


def with_env_values(options: PoolOptions, token: str | None) -> PoolOptions:
    env = next((env for env, known in list(_env_tokens.items()) if known == token), None)
    return options if env is None else replace(options, env=env, required_env=())
