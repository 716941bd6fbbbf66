"""Imported by every Python under `rpcloader run`, whatever its version and its packages."""

import importlib.util
import json
import os
import sys


def _run_the_sites_own() -> None:
    """Imports the site's own sitecustomize, which this one hides by being first on the path."""
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    ours = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


def _start() -> None:
    try:
        from rpcloader.run.startup import start
    except (ImportError, SyntaxError) as error:
        # A Python without torch has no loaders, and may well be some tool of the system's.
        is_the_command = json.loads(os.environ["RPCLOADER_RUN"])["pid"] == os.getpid()
        if is_the_command or importlib.util.find_spec("torch"):
            sys.stderr.write(
                f"rpcloader: {sys.executable} can't import rpcloader ({error}), so its loaders "
                "stay on this machine. Install rpcloader in that environment.\n"
            )
    else:
        start()


try:
    _run_the_sites_own()
finally:
    if os.environ.get("RPCLOADER_RUN"):
        _start()
