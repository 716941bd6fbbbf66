"""Gives a waiting process what a new one would have been started with.

`python handover.py SOCKET ARGUMENT...` gives server.py there its own streams and environment.
"""

import fcntl
import json
import os
import socket
import sys

_MAX_BYTES, _MAX_DESCRIPTORS = 1 << 20, 8


def send(channel, arguments, environment, descriptors):
    message = json.dumps([arguments, os.getcwd(), environment, descriptors])
    socket.send_fds(channel, [message.encode()], descriptors)


def take_over(channel):
    """Returns the arguments. Ends this process if the other has gone without sending any."""
    with channel:
        message, received, _, _ = socket.recv_fds(channel, _MAX_BYTES, _MAX_DESCRIPTORS)
    if not message:
        os._exit(0)
    arguments, folder, environment, numbers = json.loads(message)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    # Out of the way first, as one may have arrived under the number that another must get.
    moved = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(numbers) + 1) for descriptor in received]
    for descriptor in received:
        os.close(descriptor)
    for descriptor, number in zip(moved, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    return arguments


if __name__ == "__main__":
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(sys.argv[1])
        send(server, sys.argv[2:], dict(os.environ), [0, 1, 2])
