"""The supervisor's hold on the processes below it."""

import itertools
import logging
import os
import resource
import socket
import sys
from collections.abc import Callable, Sequence

from rpcloader.errors import RpcLoaderError
from rpcloader.net.messages import Message
from rpcloader.node.shared import commands, posix
from rpcloader.node.shared.commands import Channel, Report
from rpcloader.system.event_loop import EventLoop, Timer

logger = logging.getLogger(__name__)

# A process's channel closes a moment before its parent can say how it ended.
_EXIT_STATUS_WAIT_S = 0.5
# Three for the process, and room for its regions.
_DESCRIPTORS_PER_PROCESS = 8
_OWN_DESCRIPTORS = 48
_PROCESS_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # So that asking whether there is a GPU doesn't set up CUDA, which no fork survives.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}


class ChildProcess:
    """Calls `on_exit` once if it ends by itself, and nothing after `kill()`."""

    def __init__(
        self,
        children: "ChildProcesses",
        on_report: Callable[[Report], None],
        on_exit: Callable[[int | None], None],
    ) -> None:
        self.number = next(children.numbers)
        self.pid: int | None = None
        self.alive = True
        self._children, self._on_report, self._on_exit = children, on_report, on_exit
        self._exit_timer: Timer | None = None
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        self.channel = Channel(ours, commands.REPORTS)
        # Closing the write end kills the process. We keep the read end too,
        # so that it still ends what a crashed process left running.
        self._lifeline = os.pipe()
        self.inheritance = (theirs.detach(), os.dup(self._lifeline[0]))
        children.members[self.number] = self
        children.event_loop.watch(ours, self._read)

    def send(self, command: Message, descriptors: Sequence[int] = ()) -> None:
        self.send_all([command], descriptors)

    def send_all(self, commands: Sequence[Message], descriptors: Sequence[int] = ()) -> None:
        self.channel.send(commands, descriptors)
        if self.channel.backlogged and self._exit_timer is None:
            self._children.event_loop.watch(self.channel.socket, self._read, self._write)

    def _write(self) -> None:
        self.channel.flush()
        if not self.channel.backlogged:
            self._children.event_loop.watch(self.channel.socket, self._read)

    def _read(self) -> bool:
        try:
            reports = self.channel.receive()
        except BlockingIOError:
            return False
        except EOFError:
            event_loop = self._children.event_loop
            event_loop.watch(self.channel.socket, None)
            self._exit_timer = event_loop.after(_EXIT_STATUS_WAIT_S, lambda: self.ended(None))
            return False
        for report in reports:
            if not self.alive:
                return False
            if isinstance(report, commands.Started):
                self.pid = report.pid
            elif isinstance(report, commands.Exited):
                if child := self._children.members.get(report.child):
                    child.ended(report.status)
            else:
                self._on_report(report)
        return self.alive

    def ended(self, code: int | None) -> None:
        while self._exit_timer is None and self._read():
            pass  # Its last words may be a finished result, which must not be blamed.
        if self.alive:
            self.kill()
            self._on_exit(code)

    def kill(self) -> None:
        if not self.alive:
            return
        self.alive = False
        if self._exit_timer:
            self._exit_timer.cancel()
        del self._children.members[self.number]
        self._children.event_loop.watch(self.channel.socket, None)
        read_end, write_end = self._lifeline
        os.close(write_end)
        os.close(read_end)
        self.channel.close()


class ChildProcesses:
    """All of them, and the fork server, which is replaced if it dies."""

    def __init__(self, event_loop: EventLoop) -> None:
        self.event_loop = event_loop
        self.numbers = itertools.count(1)
        self.members: dict[int, ChildProcess] = {}
        self.libraries: dict[str, str] = {}
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._max_members = (limit - _OWN_DESCRIPTORS) // _DESCRIPTORS_PER_PROCESS
        posix.adopt_orphans()
        self._start_fork_server()

    def fork(
        self,
        parent: ChildProcess | None,
        on_report: Callable[[Report], None],
        on_exit: Callable[[int | None], None],
    ) -> ChildProcess:
        child = ChildProcess(self, on_report, on_exit)
        if len(self.members) <= self._max_members:
            (parent or self._fork_server).send(commands.Fork(child.number), child.inheritance)
        else:
            logger.error("too many processes for the limit on open files; raise `ulimit -n`")
            for descriptor in child.inheritance:
                os.close(descriptor)  # So that it ends as one that could not be forked.
        return child

    def _start_fork_server(self) -> None:
        fork_server = self._fork_server = ChildProcess(
            self, self._fork_server_reported, self._fork_server_exited
        )
        for descriptor in fork_server.inheritance:
            os.set_inheritable(descriptor, True)
        fork_server.pid = os.posix_spawn(
            sys.executable,
            [sys.executable, "-m", "rpcloader.node.child", *map(str, fork_server.inheritance)],
            {**os.environ, **_PROCESS_ENVIRONMENT},
            file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)],
            setsigmask=posix.JOB_SIGNALS,
        )
        for descriptor in fork_server.inheritance:
            os.close(descriptor)

    def _fork_server_reported(self, report: Report) -> None:
        if isinstance(report, commands.Booted):
            self.libraries = report.libraries

    def _fork_server_exited(self, code: int | None) -> None:
        if not self.libraries and code is not None and code > 0:
            raise RpcLoaderError(
                f"{sys.executable} can't start a worker; its error is above. Check that torch and "
                "NumPy import there."
            )
        logger.warning("the fork server ended with %s; replacing it", posix.describe_exit(code))
        self._start_fork_server()

    def reap(self) -> None:
        for pid, code in posix.reap():
            for process in [member for member in self.members.values() if member.pid == pid]:
                process.ended(code)

    def kill_all(self) -> None:
        for process in list(self.members.values()):
            process.kill()
