"""The agent's end of its ssh connection: lines of JSON, and empty ones as a heartbeat."""

import json
import os
import queue
import select
import signal
import threading
from typing import Any

# This mark tells our lines from those of login scripts. host.sh uses it too.
MARK = "@rpcloader"


class AgentError(Exception):
    """This host can't serve. The text says why, and what to do."""


def send(kind: str, content: object = "") -> None:
    print(MARK, kind, json.dumps(content), flush=True)


class Lifeline:
    """Reads the standard input, and sends this process SIGTERM if that ends or falls silent."""

    def __init__(self) -> None:
        self.silence_s = 600.0
        self._is_cut = False
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def receive(self) -> Any:
        return json.loads(self._lines.get())

    def cut(self) -> None:
        """From now on this process outlives the connection."""
        self._is_cut = True

    def _read(self) -> None:
        unfinished = b""
        while select.select([0], [], [], self.silence_s)[0] and (data := os.read(0, 1 << 16)):
            *lines, unfinished = (unfinished + data).split(b"\n")
            for line in filter(None, lines):
                self._lines.put(line)
        if not self._is_cut:
            # The signal goes to the main thread, to interrupt whatever that thread waits for.
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
