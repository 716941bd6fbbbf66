"""`rpcloader ssh`: launchers that outlive a run, and what rpcloader keeps on a host."""

import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO

from rpcloader.elastic.folder import PoolOrder
from rpcloader.elastic.pace import pace_from_environment
from rpcloader.elastic.provider import ProviderError
from rpcloader.elastic.ssh.changes import SyncedFiles
from rpcloader.elastic.ssh.session import HostSession, instructions
from rpcloader.net.addresses import DEFAULT_PORT, Login

_printing = threading.Lock()


def start(order: PoolOrder, name: str, key_file: str | None) -> bool:
    """Prints the address of each launcher that is up. Returns True if all are."""
    flags = (f"--port={DEFAULT_PORT}", *order.launcher_flags)
    told = instructions(name, key_file, flags, order.sync, pace_from_environment(), stays=True)
    told = told._replace(data_version=SyncedFiles(order.sync, uses_inotify=False).version)

    def start_one(session: HostSession) -> None:
        address = session.start(told, order.python)
        session.close(wait_s=0)  # The agent lives on, so ssh would never end by itself.
        _print(str(address), sys.stdout)

    return _on_each(order.hosts, start_one, sys.stderr)


def call(hosts: Sequence[Login], *words: str) -> bool:
    """Runs `status`, `stop NAME` or `clean` on each host. Returns True if all succeed."""
    return _on_each(hosts, lambda session: session.call(*words), sys.stdout)


def _on_each(hosts: Sequence[Login], act: Callable[[HostSession], None], news: IO[str]) -> bool:
    def session_for(login: Login) -> HostSession:
        def say(text: str, is_warning: bool) -> None:
            _print(f"{login}: {text}", sys.stderr if is_warning else news)

        return HostSession(login, pace_from_environment(), say)

    def attempt(login: Login) -> bool:
        try:
            act(sessions[login])
        except ProviderError as error:
            _print(f"{login}: {error}", sys.stderr)
            return False
        return True

    sessions = {login: session_for(login) for login in hosts}
    with ThreadPoolExecutor(len(hosts)) as threads:
        try:
            return all(list(threads.map(attempt, hosts)))
        finally:
            for session in sessions.values():
                session.close()


def _print(line: str, stream: IO[str]) -> None:
    with _printing:
        print(line, file=stream, flush=True)
