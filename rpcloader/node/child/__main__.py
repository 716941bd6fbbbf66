"""Starts the fork server: `python -m rpcloader.node.child CHANNEL_FD LIFELINE_FD`."""

import sys

from rpcloader.node.shared.posix import die_with_lifeline

if __name__ == "__main__":
    channel_fd, lifeline_fd = map(int, sys.argv[1:])
    # Before importing torch, which takes seconds that the supervisor may not live through.
    die_with_lifeline(lifeline_fd)

    from rpcloader.node.child.command_loop import main

    main(channel_fd, lifeline_fd)
