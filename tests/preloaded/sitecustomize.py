"""Has a node's fork server import what the test modules do, which each build would else repeat."""

import gc
import importlib
import os
import sys

if "rpcloader.node.child" in sys.orig_argv:
    gc.disable()  # As the fork server does for its own imports. It turns it on again.
    import hypothesis.strategies  # noqa: F401
    import psutil  # noqa: F401
    import pytest  # noqa: F401

    from rpcloader import RemoteDataLoader, RemoteModule, install  # noqa: F401

    for name in os.environ.get("ALSO_PRELOAD", "").split():
        importlib.import_module(name)
