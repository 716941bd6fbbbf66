"""The `rpcloader` command: run, ssh, status, check and key. It starts without torch."""

import io
import os
import signal
import sys

from rpcloader.errors import RpcLoaderError
from rpcloader.system.text import plain

_KILLED_BY_SIGNAL = 128


def main(argv: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            # This import is inside the `try`, so that Ctrl-C during the imports is caught too.
            from rpcloader.cli.arguments import run_command

            return run_command(argv)
        finally:
            _flush()
    except KeyboardInterrupt:
        return _KILLED_BY_SIGNAL + signal.SIGINT
    except BrokenPipeError:
        return _KILLED_BY_SIGNAL + signal.SIGPIPE
    except (RpcLoaderError, OSError) as error:
        print(f"rpcloader: error: {plain(error)}", file=sys.stderr)
        return 2


def _flush() -> None:
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError:
        # Discard the rest, so that Python's own flush at exit doesn't fail with a traceback.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        raise
