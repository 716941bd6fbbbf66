"""Replaces this process with the user's command, so signals, streams and exit code are its own."""

import json
import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from rpcloader.errors import RpcLoaderError
from rpcloader.net.addresses import WORKERS_VARIABLE, parse_workers
from rpcloader.run.startup import OPTIONS_VARIABLE, OUTERMOST_VARIABLE, Options

_SITE = Path(__file__).with_name("site")


def execute(command: Sequence[str], workers: str | None, options: Options) -> NoReturn:
    try:
        nodes = parse_workers(workers)
        if options.pool_order and nodes and nodes.inline:
            raise ValueError("--workers inline uses no nodes; use --workers local beside a pool")
    except ValueError as error:
        raise RpcLoaderError(str(error)) from error
    environment = {
        **os.environ,
        OPTIONS_VARIABLE: json.dumps(options._asdict()),
        OUTERMOST_VARIABLE: "",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_SITE), os.environ.get("PYTHONPATH")])),
    }
    if nodes:
        # Host files are read and paths made absolute now, as the command may change its folder.
        quoted = (f'@"{entry[1:]}"' if entry[0] == "@" else entry for entry in nodes.entries())
        environment[WORKERS_VARIABLE] = ",".join(quoted)
    # Python ignores these signals, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        raise RpcLoaderError(
            f"can't run {command[0]!r}: {error.strerror}. Give the whole command after --, as in: "
            "rpcloader run -- python train.py"
        ) from error
