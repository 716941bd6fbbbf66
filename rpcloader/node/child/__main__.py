"""Starts the fork server: `python -m rpcloader.node.child CHANNEL_FD LIFELINE_FD [CACHE_FD...]`."""

import gc
import sys

from rpcloader.node.shared.posix import die_with_lifeline

if __name__ == "__main__":
    channel_fd, lifeline_fd, *cache_fds = map(int, sys.argv[1:])
    # This comes before importing torch, since the supervisor may die in the seconds that that
    # takes.
    die_with_lifeline(lifeline_fd)

    gc.disable()  # Imports make many objects and little garbage.
    from rpcloader.cache import node_cache
    from rpcloader.node.child.command_loop import main

    gc.enable()
    if cache_fds:
        node_cache.attach(*cache_fds)
    main(channel_fd, lifeline_fd)
