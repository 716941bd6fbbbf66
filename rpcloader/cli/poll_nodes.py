"""Asks all nodes for their status at once."""

import enum
from concurrent.futures import Future, wait
from dataclasses import dataclass

from rpcloader.cli.observer import Observer, library_warning, python_problem
from rpcloader.cli.targets import find_addresses
from rpcloader.errors import AuthenticationError, VersionMismatchError
from rpcloader.net.addresses import Address, WorkerList
from rpcloader.net.dialer import Unreachable
from rpcloader.net.handshake import Welcome
from rpcloader.net.messages import Status


class NodeState(enum.Enum):
    UP = "up"
    DRAINING = "draining"
    DOWN = "down"
    WRONG_KEY = "wrong key"
    WRONG_PYTHON = "wrong python"
    WRONG_PROTOCOL = "wrong protocol"
    WAITING = "waiting"


@dataclass(frozen=True)
class NodeReport:
    address: Address
    state: NodeState
    # Why the node is not up, or a warning for a node that is.
    note: str
    welcome: Welcome | None = None
    status: Status | None = None


@dataclass(frozen=True)
class PoolReport:
    nodes: list[NodeReport]
    folder_problems: list[str]

    @property
    def all_up(self) -> bool:
        return not self.folder_problems and all(node.state is NodeState.UP for node in self.nodes)


def _ask(observer: Observer, address: Address) -> NodeReport:
    try:
        with observer.visit(address, data_port=False) as visit:
            welcome, status = visit.welcome, visit.status()
    except Unreachable as error:
        return NodeReport(address, NodeState.DOWN, str(error))
    except AuthenticationError as error:
        return NodeReport(address, NodeState.WRONG_KEY, str(error))
    except VersionMismatchError as error:
        return NodeReport(address, NodeState.WRONG_PROTOCOL, str(error))
    if problem := python_problem(welcome):
        state, note = NodeState.WRONG_PYTHON, problem
    elif status.draining:
        state, note = NodeState.DRAINING, "it is stopping, and takes no new work"
    else:
        state, note = NodeState.UP, library_warning(welcome, status.libraries)
    return NodeReport(address, state, note, welcome, status)


class NodePoller:
    """Keeps at most one question open for each node, however often it is polled."""

    def __init__(self, observer: Observer, workers: WorkerList) -> None:
        self._observer, self._workers = observer, workers
        self._unanswered: dict[Address, Future[NodeReport]] = {}
        self._down: dict[Address, NodeReport] = {}

    def take(self, patience_s: float | None = None) -> PoolReport:
        """A node that outlasts `patience_s` is not asked again: a later call takes its answer."""
        addresses, folder_problems = find_addresses(self._workers)
        asked = {
            address: self._unanswered.get(address) or self._observer.in_background(_ask, address)
            for address in addresses
        }
        answered = wait(asked.values(), patience_s).done
        self._unanswered = {a: future for a, future in asked.items() if future not in answered}
        nodes = [
            future.result() if future in answered else self._while_silent(address)
            for address, future in asked.items()
        ]
        self._down = {node.address: node for node in nodes if node.state is NodeState.DOWN}
        return PoolReport(nodes, folder_problems)

    def _while_silent(self, address: Address) -> NodeReport:
        return self._down.get(address) or NodeReport(address, NodeState.WAITING, "no answer yet")
