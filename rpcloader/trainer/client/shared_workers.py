"""Ends a deployment's shared workers with their epoch, as torch ends its own."""

import contextlib
import queue
import threading
from collections.abc import Callable

# A node that is frozen must not hold up the end of each epoch for long.
_END_WAIT_S = 1.0


class SharedWorkers:
    """Knows who uses them: epochs, which may overlap, and profiles. Each is named by a token.

    The epochs of persistent workers have their base seed for a token, and never release it.
    """

    def __init__(self, renew: Callable[[Callable[[], None]], None]) -> None:
        """`renew` has the nodes replace used workers, and calls back once those hold no file."""
        self._renew = renew
        self._users: set[object] = set()

    def claim(self, token: object) -> None:
        """For an epoch that starts, and must not get workers that have loaded anything else."""
        if self._users and token not in self._users:
            self._renew(lambda: None)
            self._users = {user for user in self._users if not isinstance(user, int)}
        self._users.add(token)

    def share(self, token: object) -> None:
        """For a user that takes them as they are."""
        self._users.add(token)

    def release(self, token: object) -> None:
        """The last user waits until their files are closed, as the program may now write those."""
        self._users.discard(token)
        if self._users:
            return
        ended: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._renew(lambda: ended.put(None))
        # The collector may close an epoch on one of our own threads, which must not block.
        if not threading.current_thread().name.startswith("rpcloader-"):
            with contextlib.suppress(queue.Empty):
                ended.get(timeout=_END_WAIT_S)
