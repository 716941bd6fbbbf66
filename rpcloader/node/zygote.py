"""Entry point of the first process below the supervisor: `-m ... CHANNEL_FD LIFELINE_FD`."""

import sys

from rpcloader.node.system import die_with_lifeline

if __name__ == "__main__":
    channel_fd, lifeline_fd = map(int, sys.argv[1:])
    # Before importing torch, which takes seconds that the supervisor may not live through.
    die_with_lifeline(lifeline_fd)

    from rpcloader.node.runner import main

    main(channel_fd, lifeline_fd)
