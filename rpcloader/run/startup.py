"""Runs as each Python under `rpcloader run` starts. It must be quick, and must not import torch."""

import atexit
import contextlib
import functools
import json
import logging
import os
import select
import socket
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

import wrapt

from rpcloader.system.rank import is_first_rank

if TYPE_CHECKING:
    from rpcloader.trainer.client.pool import WorkerPool

OPTIONS_VARIABLE = "RPCLOADER_RUN"
# The socket at which the outermost Python hears that some process has seen a loader.
OUTERMOST_VARIABLE = "RPCLOADER_RUN_OUTERMOST"


class Options(NamedTuple):
    all_loaders: bool
    # The keywords of WorkerPool, and of RemoteDataLoader, that flags have set.
    of_pool: dict[str, Any]
    of_loader: dict[str, Any]
    # A PoolOrder, for --slurm or --ssh.
    pool_order: dict[str, Any] | None
    # Of the command itself.
    pid: int


def start() -> None:
    options = Options(**json.loads(os.environ[OPTIONS_VARIABLE]))
    if not os.environ.get(OUTERMOST_VARIABLE):
        os.environ[OUTERMOST_VARIABLE] = f"rpcloader-{os.urandom(8).hex()}"
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        listener.bind(_address())
        atexit.register(_say_if_none_was_seen, listener, os.getpid(), options)
    wrapt.register_post_import_hook(functools.partial(_install, options), "torch")


def _address() -> str:
    """In the abstract namespace, so that nothing is left behind."""
    return f"\0{os.environ.get(OUTERMOST_VARIABLE)}"


def _install(options: Options, _torch: object) -> None:
    from rpcloader.integrations.serving import Installation

    Installation(_pool(options), options.all_loaders, options.of_loader, _tell_outermost)


def _pool(options: Options) -> "WorkerPool | None":
    from rpcloader.trainer.client.pool import WorkerPool, set_default_pool

    if options.pool_order is None:
        return WorkerPool(**options.of_pool) if options.of_pool else None

    from rpcloader.elastic.pools import pool_of

    pool = pool_of(options.pool_order, **options.of_pool)
    set_default_pool(pool)
    # The program knows nothing of the pool, so its own logging wouldn't show the decisions.
    handler, logger = logging.StreamHandler(), logging.getLogger("rpcloader.elastic")
    handler.setFormatter(logging.Formatter("rpcloader: %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    return pool


def _tell_outermost() -> None:
    # It may have ended, be on another machine, or have been told by enough others.
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, contextlib.suppress(OSError):
        sender.sendto(b"!", socket.MSG_DONTWAIT, _address())


def _say_if_none_was_seen(listener: socket.socket, pid: int, options: Options) -> None:
    """A process that has seen one gives its own report."""
    with listener:
        was_seen = bool(select.select([listener], [], [], 0)[0])
    # A shell script's small Python helpers have nothing to say.
    is_trainer = pid == options.pid or "torch" in sys.modules
    if is_trainer and not was_seen and pid == os.getpid() and is_first_rank():
        print(
            "rpcloader: no loader was served, as the command read from no plain torch DataLoader "
            "on this machine.",
            file=sys.stderr,
        )
