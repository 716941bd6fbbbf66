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

from rpcloader.plugins import hook_frameworks
from rpcloader.system.processes import is_first_rank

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
    # The id of the command's own process.
    pid: int


def start() -> None:
    options = Options(**json.loads(os.environ[OPTIONS_VARIABLE]))
    if not os.environ.get(OUTERMOST_VARIABLE):
        os.environ[OUTERMOST_VARIABLE] = f"rpcloader-{os.urandom(8).hex()}"
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        listener.bind(_address())
        atexit.register(_say_if_none_was_seen, listener, os.getpid(), options)
    hook_frameworks()  # Now, as torch may be imported by a framework that is only half imported.
    wrapt.register_post_import_hook(functools.partial(_install, options), "torch")


def _address() -> str:
    """The address is in Linux's abstract namespace, so that no file is left behind."""
    return f"\0{os.environ.get(OUTERMOST_VARIABLE)}"


def _install(options: Options, _torch: object) -> None:
    from rpcloader import errors
    from rpcloader.integrations.serving import Installation
    from rpcloader.run.options import advising_flags

    errors.rewordings.append(advising_flags)
    Installation(_pool(options), options.all_loaders, options.of_loader, _tell_outermost)


def _pool(options: Options) -> "WorkerPool | None":
    """Makes the pool that the flags describe. The program's own RemoteDataLoaders get it too."""
    from rpcloader.run.options import NamedFunction
    from rpcloader.trainer.client.pool import WorkerPool, set_default_pool

    keywords = dict(options.of_pool)
    if "setup" in keywords:
        keywords["setup"] = NamedFunction(keywords["setup"])
    if options.pool_order:
        from rpcloader.elastic.pools import pool_of

        pool: WorkerPool = pool_of(options.pool_order, **keywords)
        _show_decisions()
    elif keywords:
        pool = WorkerPool(**keywords)
    else:
        return None
    set_default_pool(pool)
    return pool


def _show_decisions() -> None:
    # The program knows nothing of the pool, so its own logging wouldn't show the decisions.
    handler, logger = logging.StreamHandler(), logging.getLogger("rpcloader.elastic")
    handler.setFormatter(logging.Formatter("rpcloader: %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False


def _tell_outermost() -> None:
    # The outermost Python may have ended, be on another machine, or have a full socket.
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, contextlib.suppress(OSError):
        sender.sendto(b"!", socket.MSG_DONTWAIT, _address())


def _say_if_none_was_seen(listener: socket.socket, pid: int, options: Options) -> None:
    """Says that no process saw a loader. A process that saw one gives its own report."""
    with listener:
        was_seen = bool(select.select([listener], [], [], 0)[0])
    # A shell script's small Python helpers have nothing to say.
    is_trainer = pid == options.pid or "torch" in sys.modules
    if is_trainer and not was_seen and pid == os.getpid() and is_first_rank():
        print(
            "rpcloader: no loader was served, as the command read from no torch DataLoader on this "
            "machine.",
            file=sys.stderr,
        )
