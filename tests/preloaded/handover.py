"""Gives a waiting process the arguments, streams and environment that a new one would get.

`python handover.py SOCKET ARGUMENT...` passes its own to the server.py that listens on SOCKET.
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
    """Applies what `send` has sent, and returns the arguments. Exits if the sender has gone."""
    with channel:
        message, received, _, _ = socket.recv_fds(channel, _MAX_BYTES, _MAX_DESCRIPTORS)
    if not message:
        os._exit(0)
    arguments, folder, environment, numbers = json.loads(message)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    # The descriptors are moved out of the way first, as one may have the number that another must
    # get.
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
