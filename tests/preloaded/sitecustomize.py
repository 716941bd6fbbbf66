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
        """The one that server.py has left us. If it dies, the next is started as usual."""
        os.posix_spawn = spawn
        pid, descriptor = map(int, waiting.split())
        resource.prlimit(pid, resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE))
        with socket.socket(fileno=descriptor) as channel:
            handover.send(channel, command, environment, [int(each) for each in command[3:]])
        return pid

    os.posix_spawn = wake_fork_server

# What the test modules import, which each build would else import again.
if "rpcloader.node.child" in sys.orig_argv:
    gc.disable()  # As the fork server does for its own imports. It turns it on again.
    import hypothesis.strategies  # noqa: F401
    import psutil  # noqa: F401
    import pytest  # noqa: F401
    import torch

    from rpcloader import RemoteDataLoader, RemoteModule, install  # noqa: F401

    # What torch imports for its first unpickled tensor, which differs between versions.
    pickle.loads(pickle.dumps(torch.empty(0)))

    for name in os.environ.get("ALSO_PRELOAD", "").split():
        importlib.import_module(name)
