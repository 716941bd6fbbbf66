"""Runs at the start of a test node's launcher and of its fork server."""

import gc
import importlib
import os
import pickle
import resource
import socket
import sys

if waiting := os.environ.pop("WAITING_FORK_SERVER", None):
    import handover

    spawn = os.posix_spawn

    def wake_fork_server(_, command, environment, **__):
        """Wakes the fork server that server.py has left waiting. Any later one starts as usual."""
        os.posix_spawn = spawn
        pid, descriptor = map(int, waiting.split())
        resource.prlimit(pid, resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE))
        with socket.socket(fileno=descriptor) as channel:
            handover.send(channel, command, environment, [int(each) for each in command[3:]])
        return pid

    os.posix_spawn = wake_fork_server

# The fork server imports what the test modules do, so that each build need not do it again.
if "rpcloader.node.child" in sys.orig_argv:
    # The fork server does this for its own imports too, and turns the collector on again.
    gc.disable()
    import hypothesis.strategies  # noqa: F401
    import psutil  # noqa: F401
    import pytest  # noqa: F401
    import torch

    from rpcloader import RemoteDataLoader, RemoteModule, install  # noqa: F401

    # This imports what torch needs to unpickle a tensor, which differs between its versions.
    # From Python 3.15 on, torch aborts if it frees a storage this early in the start-up.
    if sys.version_info < (3, 15):
        pickle.loads(pickle.dumps(torch.empty(0)))

    for name in os.environ.get("ALSO_PRELOAD", "").split():
        importlib.import_module(name)
