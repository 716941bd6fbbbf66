import contextlib
import socket
import types

from rpcloader.node.shared import commands
from rpcloader.node.supervisor.children import ChildProcess
from rpcloader.system.event_loop import EventLoop


def test_a_process_that_is_killed_before_its_first_report_is_read_has_a_known_pid():
    """Without the pid, an epoch's end couldn't wait for that worker to let go of its files."""
    heard = []
    with contextlib.closing(EventLoop()) as loop:
        children = types.SimpleNamespace(numbers=iter([1, 2]), members={}, event_loop=loop)
        started, silent = (ChildProcess(children, heard.append, heard.append) for _ in range(2))

        def report(ends):
            theirs = socket.fromfd(ends[0], socket.AF_UNIX, socket.SOCK_STREAM)
            with contextlib.closing(commands.Channel(theirs, commands.COMMANDS)) as channel:
                channel.queue([commands.Started(1234)], ())
                channel.flush()

        started.connect(report)
        silent.connect(lambda _: None)
        started.kill()
        silent.kill()
    assert (started.pid, silent.pid, heard) == (1234, None, [])
