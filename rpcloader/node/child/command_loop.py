"""The main loop of every process below the supervisor.

The fork server has torch imported and nothing else. It forks a template for each dataset, and a
template forks workers, or further templates for changed versions of its dataset.
"""

import contextlib
import faulthandler
import gc
import os
import selectors
import signal
import socket
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
import wrapt

from rpcloader.cache import node_cache
from rpcloader.fast import hooks as fast_hooks
from rpcloader.net.messages import Failure, InlinePayload, Message, Warned
from rpcloader.node.child.node_host import NodeHost, capture_failure, refuse_breakpoint
from rpcloader.node.child.output import OutputForwarder, sendable_number, sendable_text
from rpcloader.node.child.sample_board import SampleBoard
from rpcloader.node.child.worker import Worker
from rpcloader.node.shared import commands, posix
from rpcloader.node.shared.commands import Channel, UploadedPayload
from rpcloader.payload.buffers.allocators import Recycler, bytes_of
from rpcloader.payload.pickling import unpack_request
from rpcloader.system.vectored_io import read_at
from rpcloader.torch_compat.seeding import seed_all
from rpcloader.usercode.loading.machine import library_versions
from rpcloader.usercode.restore import assign_globals, rank_reads

_SPARE_UPLOAD_BYTES = 64 << 20
_MAX_DISTINCT_WARNINGS = 1000
_MAX_WARNING_CHARACTERS = 10_000


class _Forked(BaseException):
    """Unwinds a new child's stack, which would otherwise grow with every generation."""

    def __init__(self, channel_fd: int, lifeline_fd: int) -> None:
        self.descriptors = (channel_fd, lifeline_fd)


class CommandLoop:
    """Obeys the supervisor's commands in order. A forked child goes on with a copy of the loop.

    Once a build step has failed, the loop applies no more, and answers each request with the
    failure.
    """

    def __init__(self) -> None:
        self._host = NodeHost()
        self._output = OutputForwarder(self._report)
        self._stack_file: int | None = None
        self._is_shared = False
        self._has_fast_paths = True
        self._failure: Failure | None = None
        self._worker: Worker | None = None
        self._allocate = Recycler(_SPARE_UPLOAD_BYTES)
        self._warned: set[tuple[str, type]] = set()
        self._children: dict[int, int] = {}
        self._signals: posix.SignalPipe | None = None

    def serve(self, channel_fd: int, lifeline_fd: int) -> None:
        """Returns when the supervisor hangs up."""
        posix.die_with_lifeline(lifeline_fd)
        posix.survive_job_signals()
        self._pid, self._lifeline = os.getpid(), lifeline_fd
        # The lock is needed because any of the user's threads may warn. Each fork makes a new one,
        # as another thread may have held the old one at the fork.
        self._reporting = threading.RLock()
        self._channel = Channel(socket.socket(fileno=channel_fd), commands.COMMANDS)
        self._report(commands.Started(self._pid))
        if self._host.dataset is None:
            self._report(commands.Booted(library_versions()))
        warnings.showwarning = self._forward_warning
        self._output.follow_fork()
        posix.unshare_read_offsets()
        while True:
            if self._signals:
                self._reap_until_command(self._signals)
            try:
                received = self._channel.receive()
            except EOFError:
                return
            for command in received:
                self._obey(command)

    def _report(self, report: Message, descriptors: Sequence[int] = ()) -> None:
        with self._reporting:
            self._channel.send([report], descriptors)

    def _obey(self, command: commands.Command) -> None:
        match command:
            case commands.RunAttempt():
                assert self._worker
                unpack = self._unpacker(command.request)
                board = SampleBoard(self._channel.take_descriptor()) if command.is_divided else None
                report = self._worker.run(command, unpack, board)
                self._output.flush()
                self._report(*report)
            case commands.DropRegion():
                assert self._worker
                self._worker.regions.drop(command.region)
            case commands.Fork():
                self._fork(command.child, command.session)
            case commands.Attach():
                self._attach(command)
            case commands.ApplyStep():
                with self._building():
                    self._apply(self._unpacker(command.step))
            case commands.Describe():
                with self._building():
                    applied = self._describe(command.is_complete)
                self._report(applied)
            case commands.BecomeWorker():
                self._worker = Worker(self._host, command, self._failure, self._output)
                self._output.flush()

    def _attach(self, attach: commands.Attach) -> None:
        inherited, self._stack_file = self._stack_file, self._channel.take_descriptor()
        # faulthandler needs no GIL, so it answers even during a native call that holds the GIL.
        faulthandler.register(commands.STACK_SIGNAL, self._stack_file, all_threads=False)
        if inherited is not None:
            os.close(inherited)
        self._output.start(attach.log_levels)
        self._is_shared, self._has_fast_paths = attach.is_shared, attach.has_fast_paths

    @contextlib.contextmanager
    def _building(self) -> Iterator[None]:
        watching = rank_reads.watching(partial(self._report_rank_read, os.getpid()))
        with watching if self._is_shared else contextlib.nullcontext():
            yield
        self._output.flush()

    def _report_rank_read(self, pid: int) -> None:
        if os.getpid() == pid:  # A process that the user's code has forked has no channel.
            self._report(commands.ReadRank())

    def _apply(self, unpack: Callable[[], Any]) -> None:
        try:
            seed_all(0)
            step = assign_globals.unpack_step(unpack)
            if self._failure is None:
                self._host.apply(step)
        except Exception as error:
            self._failure = self._failure or capture_failure(error)

    def _describe(self, is_complete: bool) -> commands.StepsApplied:
        if self._failure is None and is_complete:
            try:
                return commands.StepsApplied(self._host.describe(), None)
            except Exception as error:
                self._failure = capture_failure(error)
        return commands.StepsApplied(None, self._failure)

    def _unpacker(self, payload: InlinePayload | UploadedPayload) -> Callable[[], Any]:
        if isinstance(payload, InlinePayload):
            return partial(unpack_request, payload.head, payload.buffers)
        return partial(self._unpack_upload, payload, self._channel.take_descriptor())

    def _unpack_upload(self, upload: UploadedPayload, fd: int) -> Any:
        """Unpacks a copy of an upload, because the supervisor reuses the upload's file."""
        try:
            head = bytearray(upload.head_size)
            buffers = [self._allocate(size) for size in upload.sizes]
            read_at(fd, 0, [memoryview(head), *(bytes_of(buffer).data for buffer in buffers)])
        finally:
            os.close(fd)
        return unpack_request(bytes(head), buffers)

    def _fork(self, child: int, session: int) -> None:
        descriptors = self._channel.take_descriptor(), self._channel.take_descriptor()
        self._signals = self._signals or posix.SignalPipe()
        if self._has_fast_paths:
            fast_hooks.prepare_for_workers()
        # A garbage collection writes to every object, which would make a child copy each page.
        gc.freeze()
        signal.pthread_sigmask(signal.SIG_BLOCK, posix.JOB_SIGNALS)
        try:
            with warnings.catch_warnings():
                # Python warns of forking a process with threads. But libraries often leave idle
                # threads, and torch's own loader forks regardless.
                warnings.simplefilter("ignore", DeprecationWarning)
                pid = os.fork()
        except OSError as error:
            print(f"rpcloader: can't fork a process: {error}", file=sys.__stderr__, flush=True)
            self._report(commands.Exited(child, None))
        else:
            if pid == 0:
                self._signals.close()
                self._signals = None
                self._children.clear()
                self._channel.close()
                os.close(self._lifeline)
                node_cache.work_for(session)
                raise _Forked(*descriptors)
            self._children[pid] = child
        signal.pthread_sigmask(signal.SIG_UNBLOCK, posix.JOB_SIGNALS)
        for descriptor in descriptors:
            os.close(descriptor)

    def _reap_until_command(self, signals: posix.SignalPipe) -> None:
        with selectors.PollSelector() as selector:
            selector.register(signals, selectors.EVENT_READ)
            selector.register(self._channel.socket, selectors.EVENT_READ)
            while any(key.fileobj is signals for key, _ in selector.select()):
                signals.read()
                for pid, code in posix.reap():
                    if pid in self._children:
                        self._report(commands.Exited(self._children.pop(pid), code))

    def _forward_warning(
        self,
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: object = None,
        line: object = None,
    ) -> None:
        text = sendable_text(message, _MAX_WARNING_CHARACTERS)
        # The user's code has forked this process, so it has no channel.
        if os.getpid() != self._pid:
            sys.stderr.write(warnings.formatwarning(message, category, filename, lineno))
        elif (text, category) not in self._warned and len(self._warned) < _MAX_DISTINCT_WARNINGS:
            self._warned.add((text, category))
            kind = sendable_text(category.__module__), sendable_text(category.__qualname__)
            where = sendable_text(filename), sendable_number(lineno)
            self._report(Warned(*kind, text, *where, _module_at(str(filename))))


def _module_at(filename: str) -> str | None:
    names = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
    found = next((n.get("__name__") for n in names if n.get("__file__") == filename), None)
    return None if found is None else sendable_text(found)


def main(channel_fd: int, lifeline_fd: int) -> NoReturn:
    torch.set_num_threads(1)
    # Python hides these warnings by default. We send them, and the trainer's filters decide.
    warnings.simplefilter("default", DeprecationWarning)
    # SIGTERM must still end the processes that the user's code forks, as in a multiprocessing.Pool.
    os.register_at_fork(after_in_child=posix.obey_termination)
    if os.environ.get("PYTHONBREAKPOINT") is None:
        sys.breakpointhook = refuse_breakpoint
        # From Python 3.14 on, a pdb that finds no input ends the process instead of raising.
        wrapt.register_post_import_hook(
            lambda pdb: setattr(pdb, "set_trace", refuse_breakpoint), "pdb"
        )
    # Collapsing can take a second, so skip it if a trainer's command is already waiting.
    if not posix.is_readable(channel_fd):
        posix.collapse_into_huge_pages()
    runner, descriptors = CommandLoop(), (channel_fd, lifeline_fd)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    while True:
        try:
            runner.serve(*descriptors)
        except _Forked as forked:
            descriptors = forked.descriptors
        except SystemExit as stop:
            os._exit(stop.code if isinstance(stop.code, int) else 1)
        except BaseException:
            traceback.print_exc(file=sys.__stderr__)
            os._exit(1)
        else:
            os._exit(0)
