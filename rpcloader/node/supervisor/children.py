"""Starts, talks to and ends the processes below the supervisor."""

import fcntl
import itertools
import logging
import os
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress

from rpcloader.errors import RpcLoaderError
from rpcloader.net.messages import Dropped, HeldResult, Message, ProtocolError
from rpcloader.node.shared import commands, posix
from rpcloader.node.shared.commands import Channel, Report
from rpcloader.node.supervisor import descriptors as budget
from rpcloader.system.event_loop import EventLoop, Timer

logger = logging.getLogger(__name__)

# A process's channel closes a moment before its parent can report how the process ended.
_EXIT_STATUS_WAIT_S = 0.5
_FORK_SERVER_RETRY_S = 1.0
_STACK_WAIT_S = 0.3
_MAX_STACK_BYTES = 64 << 10
# This is far above any real count or time, yet sums of such figures still fit into a message.
_MAX_FIGURE = 1 << 40
_PROCESS_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # With this variable, asking for a GPU doesn't set up CUDA, which a fork could not use.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    # A launcher may be started under `rpcloader run`, but loaders inside its datasets are local.
    "RPCLOADER_RUN": "",
}
# By default, glibc would give a batch's memory back to the system and fault it in again for the
# next batch. It raises these thresholds by itself, but only once it has freed a block of 32 MB.
_MALLOC_DEFAULTS = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}


def fork_server_environment() -> dict[str, str]:
    return {**_MALLOC_DEFAULTS, **os.environ, **_PROCESS_ENVIRONMENT}


class ChildProcess:
    """The supervisor's handle on the fork server, a template or a worker.

    Calls `on_exit` once if the process ends by itself. No callback is called after `kill()`.
    """

    def __init__(
        self,
        children: "ChildProcesses",
        on_report: Callable[[Report], None],
        on_exit: Callable[[int | None], None],
        session: int = 0,
        parent: int = 0,
    ) -> None:
        self.number, self._session, self._parent = next(children.numbers), session, parent
        self.pid: int | None = None
        self.alive = True
        self.lacked_descriptors = False
        self._children, self._on_report, self._on_exit = children, on_report, on_exit
        self._exit_timer: Timer | None = None
        self._channel: Channel[Report] | None = None
        self._is_waiting_to_write = False
        self._closing = ExitStack()

    def connect(self, start: Callable[[tuple[int, int]], None]) -> None:
        """Makes the channel and the lifeline, and calls `start` with the new process's ends."""
        try:
            ours, theirs = socket.socketpair()
            self._channel = self._closing.enter_context(closing(Channel(ours, commands.REPORTS)))
            ours.setblocking(False)
            self._closing.callback(self._read_pid)
            with theirs:
                # Closing the write end kills the process's group. We keep the read end open too, so
                # that this still ends whatever a crashed process has left running.
                read_end, write_end = os.pipe()
                self._closing.callback(os.close, read_end)
                self._closing.callback(os.close, write_end)
                start((theirs.fileno(), read_end))
        except OSError as error:
            self.give_up(error)
            return
        self._children.members[self.number] = self
        self._children.event_loop.watch(ours, self._read)

    def _read_pid(self) -> None:
        """Learns the pid of a process that was killed before its first report had been read.

        It runs after the lifeline has closed, so a process with no report has run no user code.
        """
        if self._channel and self.pid is None:
            with suppress(BlockingIOError, EOFError, ProtocolError):  # It has said nothing of use.
                reports = self._channel.receive()
                self.pid = next((r.pid for r in reports if isinstance(r, commands.Started)), None)

    def give_up(self, error: Exception) -> None:
        """Ends the process as if its fork had failed, in the event loop's next turn."""
        logger.error("can't start or reach a process: %s. Is `ulimit -n` too low?", error)
        self.lacked_descriptors = True
        self._end_after(0)

    def _end_after(self, delay_s: float) -> None:
        event_loop = self._children.event_loop
        if self._channel:
            event_loop.watch(self._channel.socket, None)
        if self._exit_timer is None:
            self._exit_timer = event_loop.after(delay_s, lambda: self.ended(None))

    @property
    def has_descriptor(self) -> bool:
        return bool(self._channel and self._channel.has_descriptor)

    def take_descriptor(self) -> int:
        assert self._channel
        return self._channel.take_descriptor()

    def send(self, command: Message, descriptors: Sequence[int] = ()) -> None:
        """Sends one command, with copies of `descriptors`. The caller keeps the originals."""
        try:
            copies = _duplicates(descriptors) if descriptors else []
        except OSError as error:
            self.give_up(error)
        else:
            self.send_all([command], copies)

    def send_all(self, commands: Sequence[Message], descriptors: Sequence[int] = ()) -> None:
        """Sends several commands, and takes ownership of `descriptors`."""
        if self._channel and self.alive and self._exit_timer is None:
            self._channel.queue(commands, descriptors)
            self._write()
        else:
            for descriptor in descriptors:
                os.close(descriptor)

    def _write(self) -> None:
        channel = self._channel
        assert channel
        try:
            channel.flush()
        except OSError as error:
            self.give_up(error)
            return
        if channel.backlogged != self._is_waiting_to_write:
            self._is_waiting_to_write = channel.backlogged
            write = self._write if channel.backlogged else None
            self._children.event_loop.watch(channel.socket, self._read, write)

    def _read(self) -> bool:
        assert self._channel
        try:
            reports = self._channel.receive()
            if not all(map(_is_plausible, reports)):
                raise ProtocolError("malformed message: a figure is out of range")
        except BlockingIOError:
            return False
        except EOFError:
            self._end_after(_EXIT_STATUS_WAIT_S)
            return False
        except ProtocolError as error:
            # The user's code runs in that process, and may have written to any descriptor.
            logger.error("ending process %s, which sent a %s", self.pid, error)
            self._end_after(0)
            return False
        for report in reports:
            if not self.alive:
                return False
            if isinstance(report, commands.Started):
                self.pid = self.pid or report.pid
            elif isinstance(report, commands.Exited):
                child = self._children.members.get(report.child)
                if child and child._parent == self.number:
                    child.ended(report.status)
            else:
                self._pass_on(report)
        return self.alive

    def _pass_on(self, report: Report) -> None:
        try:
            self._on_report(report)
        except Exception as error:
            # The session's state may be half changed. Ending it spares the node's other trainers.
            self._children.on_fault(self._session, error)

    def ended(self, code: int | None) -> None:
        while self._exit_timer is None and self._read():
            # The process's last report may be a finished attempt, which must not be blamed for the
            # exit.
            pass
        if self.alive:
            self.kill()
            self._on_exit(code)

    def kill(self) -> None:
        if not self.alive:
            return
        self.alive = False
        if self._exit_timer:
            self._exit_timer.cancel()
        self._children.members.pop(self.number, None)
        if self._channel:
            self._children.event_loop.watch(self._channel.socket, None)
        self._closing.close()


def _is_plausible(report: Report) -> bool:
    """Checks the figures that the supervisor adds up, waits for or reads memory by."""
    if isinstance(report, Dropped):
        return report.count < _MAX_FIGURE
    if not isinstance(report, commands.Done):
        return True
    timing, result = report.ready.timing, report.ready.result
    figures = [report.loaded, report.region_bytes, timing.samples, timing.cache_hits]
    figures.append(timing.cache_misses)
    seconds = timing.fetch_s, timing.collate_s, timing.pack_s, timing.blocked_s
    if isinstance(result, HeldResult):
        if not report.region or len(report.part_offsets) != len(result.parts):
            return False
        figures += [report.head_offset, result.head_size, *report.part_offsets]
        figures += [part.size for part in result.parts]
    return all(0 <= n < _MAX_FIGURE for n in figures) and all(abs(s) < _MAX_FIGURE for s in seconds)


def _duplicates(descriptors: Sequence[int]) -> list[int]:
    copies: list[int] = []
    with ExitStack() as undo:
        for descriptor in descriptors:
            copies.append(os.dup(descriptor))
            undo.callback(os.close, copies[-1])
        undo.pop_all()
    return copies


class ChildProcesses:
    """Every process below the supervisor. The fork server is replaced if it dies."""

    def __init__(
        self,
        event_loop: EventLoop,
        on_fault: Callable[[int, Exception], None],
        cache_descriptors: Sequence[int] = (),
    ) -> None:
        """`on_fault` gets a session's number if handling a report from its process has raised."""
        self.event_loop, self.on_fault = event_loop, on_fault
        self._cache_descriptors = cache_descriptors
        self.numbers = itertools.count(1)
        self.members: dict[int, ChildProcess] = {}
        self.libraries: dict[str, str] = {}
        self._max_members = budget.max_processes()
        posix.adopt_orphans()
        self._start_fork_server()

    def fork(
        self,
        parent: ChildProcess | None,
        session: int,
        on_report: Callable[[Report], None],
        on_exit: Callable[[int | None], None],
    ) -> ChildProcess:
        forker = parent or self._fork_server
        child = ChildProcess(self, on_report, on_exit, session, forker.number)

        def start(inheritance: tuple[int, int]) -> None:
            # We copy the descriptors here, so that a lack of them ends the child, not its parent.
            forker.send_all([commands.Fork(child.number, session)], _duplicates(inheritance))

        if len(self.members) < self._max_members:
            child.connect(start)
        else:
            child.give_up(RpcLoaderError("too many processes for the limit on open files"))
        return child

    def _start_fork_server(self) -> None:
        def start(ends: tuple[int, int]) -> None:
            inheritance = (*ends, *self._cache_descriptors)
            for descriptor in inheritance:
                os.set_inheritable(descriptor, True)
            self._fork_server.pid = os.posix_spawn(
                sys.executable,
                [sys.executable, "-m", "rpcloader.node.child", *map(str, inheritance)],
                fork_server_environment(),
                file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)],
                setsigmask=posix.JOB_SIGNALS,
            )
            for descriptor in inheritance:
                os.set_inheritable(descriptor, False)

        self._fork_server = ChildProcess(self, self._fork_server_reported, self._fork_server_exited)
        self._fork_server.connect(start)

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
        if self._fork_server.lacked_descriptors:
            self.event_loop.after(_FORK_SERVER_RETRY_S, self._start_fork_server)
        else:
            self._start_fork_server()

    def reap(self) -> None:
        for pid, code in posix.reap():
            for process in [member for member in self.members.values() if member.pid == pid]:
                process.ended(code)

    def kill_all(self) -> None:
        for process in list(self.members.values()):
            process.kill()


class StackFile:
    """The file to which one trainer's processes write their stacks. It is made when needed."""

    def __init__(self, event_loop: EventLoop) -> None:
        self._event_loop = event_loop
        self._fd: int | None = None

    def fileno(self) -> int:
        if self._fd is None:
            self._fd = posix.anonymous_file(b"stacks")
            fcntl.fcntl(self._fd, fcntl.F_SETFL, os.O_APPEND)
        return self._fd

    def ask(self, pid: int | None, answer: Callable[[str], None]) -> None:
        """Asks a process for its Python stack, and passes that to `answer` a moment later.

        The text is empty if the process wrote none, as in a call that no signal interrupts.
        """
        if pid is None or self._fd is None:
            answer("")
            return
        os.ftruncate(self._fd, 0)
        with suppress(ProcessLookupError):
            os.kill(pid, commands.STACK_SIGNAL)
        self._event_loop.after(_STACK_WAIT_S, lambda: answer(self._read()))

    def _read(self) -> str:
        dump = b"" if self._fd is None else os.pread(self._fd, _MAX_STACK_BYTES, 0)
        return dump.decode(errors="replace")

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
        self._fd = None
