"""Gives nodes that join their share of an epoch's streams.

The stream keeps its worker while a second one, on the new node, finds its way to the same place and
follows. That one takes over once it has made the very batches that were delivered meanwhile. If
anything else happens, it is dropped. A stream that is not known to be safe to read twice stays.
"""

import copy
import logging
import time
from collections import Counter
from dataclasses import dataclass

from rpcloader.trainer.client.deployment import Deployment
from rpcloader.trainer.client.result_queue import ResultQueue
from rpcloader.trainer.epochs.stream_cursor import StreamProgress
from rpcloader.trainer.epochs.stream_worker import StreamWorker
from rpcloader.trainer.scheduling.records import DedicatedWorker, ReceivedResult

logger = logging.getLogger(__name__)

# A follower that is no quicker than the stream would never catch up, unless the epoch waits for it.
_MAX_WAIT_S = 2.0
_GIVE_UP_AFTER_S = 300.0
_MAX_REPLAY_S = 60.0


@dataclass
class _Move:
    follower: StreamWorker
    node: str
    # The stream's position when the follower set out.
    began_at: int
    gives_up_at: float
    has_been_waited_for: bool = False
    has_failed: bool = False


class StreamMoves:
    """One epoch's moves of streams to nodes that have joined.

    It replaces workers in `streams`, so call `advance` only between two batches.
    """

    def __init__(
        self,
        deployment: Deployment,
        results: ResultQueue,
        progress: StreamProgress,
        streams: list[StreamWorker],
        placed_among: set[str],
    ) -> None:
        """`placed_among` are the nodes that there were when the streams got their workers."""
        self._deployment, self._results, self._progress = deployment, results, progress
        self._streams, self._known_nodes = streams, placed_among
        self._status: object = None
        self._moves: dict[int, _Move] = {}
        self._has_run_out_of_epoch = False

    @property
    def is_settled(self) -> bool:
        """Whether every move that the epoch's first nodes called for has had its chance."""
        return self._status is not None and not (self._moves or self._has_run_out_of_epoch)

    def advance(self) -> None:
        status = self._deployment.status
        if status is not self._status and all(s.node or s.cursor.ended for s in self._streams):
            self._status = status
            nodes = self._deployment.serving_nodes
            if nodes - self._known_nodes:
                self._even_out(nodes - status.unwell.keys())
            self._known_nodes = nodes
        for index, move in list(self._moves.items()):
            self._advance(index, move)

    def _even_out(self, nodes: set[str]) -> None:
        live = [stream for stream in self._streams if not stream.cursor.ended]
        if not (live and nodes):
            return
        where = {s: self._moves[s.index].node if s.index in self._moves else s.node for s in live}
        counts, workers = Counter(where.values()), {s.node: s.node_workers for s in live}
        usual = sum(workers.values()) / len(workers)

        def load(node: str, more: int = 0) -> float:
            return (counts[node] + more) / workers.get(node, usual)

        movable = [
            stream
            for stream in live
            if stream.index not in self._moves
            and (stream.can_jump or stream.replay_s < _MAX_REPLAY_S)
        ]
        while movable:
            stream = max(movable, key=lambda stream: load(stream.node))
            node = min(sorted(nodes), key=lambda node: load(node, 1))
            if load(node, 1) >= load(stream.node):
                return
            if not stream.may_run_twice:
                logger.warning(
                    "streams stay where they are for this pass, although %s has joined, as a "
                    "second reader could use up their samples. If that is safe, pass "
                    "trust_state=True.",
                    node,
                )
                return
            movable.remove(stream)
            counts[stream.node] -= 1
            counts[node] += 1
            self._set_out(stream, node)

    def _set_out(self, stream: StreamWorker, node: str) -> None:
        cursor, worker = copy.copy(stream.cursor), DedicatedWorker(node=node)
        queue = self._results.another_queue()
        follower = StreamWorker(
            self._deployment, self._results, self._progress, stream.index, cursor, worker, queue
        )
        gives_up_at = time.monotonic() + _GIVE_UP_AFTER_S
        self._moves[stream.index] = _Move(follower, node, cursor.delivered, gives_up_at)
        follower.has_batch()  # Starts its reads.

    def _advance(self, index: int, move: _Move) -> None:
        stream, follower = self._streams[index], move.follower
        is_level = self._follow(stream, move)
        behind_s = (stream.cursor.delivered - follower.cursor.delivered) * stream.last_read_s
        has_begun = follower.cursor.delivered > move.began_at
        if has_begun and not (is_level or move.has_been_waited_for) and behind_s < _MAX_WAIT_S / 2:
            move.has_been_waited_for, until = True, time.monotonic() + _MAX_WAIT_S
            self._deployment.wait(
                self._results,
                lambda: self._follow(stream, move) or time.monotonic() > until,
                lambda: f"stream {index} to move to {move.node}",
            )
        is_over = stream.cursor.ended or stream.error or time.monotonic() > move.gives_up_at
        is_done = has_begun and follower.cursor.delivered == stream.cursor.delivered
        if is_over:
            self._has_run_out_of_epoch |= stream.cursor.ended
            self._drop(index)
        elif move.has_failed or (is_done and follower.cursor.chain != stream.cursor.chain):
            text = "stream %d stays on %s, since %s did not make the same batches"
            logger.info(text, index, stream.node, move.node)
            self._drop(index)
        elif is_done and not stream.is_torn:
            logger.info("stream %d moves from %s to %s", index, stream.node, move.node)
            del self._moves[index]
            stream.cursor.anchor = follower.cursor.anchor
            follower.cursor, follower.replay_s = stream.cursor, stream.replay_s
            self._streams[index] = follower
            stream.stop()

    def _follow(self, stream: StreamWorker, move: _Move) -> bool:
        """Discards what the stream has delivered already. True if there is nothing to wait for."""
        follower = move.follower
        # Ctrl-C may have torn it, or had the stream take a batch back.
        move.has_failed |= follower.is_torn or follower.cursor.delivered > stream.cursor.delivered
        while not move.has_failed and follower.cursor.delivered < stream.cursor.delivered:
            follower.request_more()
            outcome = follower.reads[0].outcome
            if outcome is None:
                return False
            is_result = isinstance(outcome, ReceivedResult) and not outcome.failure
            report = outcome.stream_report if is_result else None
            if report and not (report.diverged or report.ended) and follower.has_batch():
                follower.commit()
            else:
                move.has_failed = True
        return True

    def _drop(self, index: int) -> None:
        self._moves.pop(index).follower.stop()

    def close(self) -> None:
        for index in list(self._moves):
            self._drop(index)
