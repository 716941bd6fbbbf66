"""Decides which of an epoch's streams move: to a node that has joined, or away from a slow one.

A stream keeps its reader while a standby on the new node finds its way to the same place and
follows. The standby takes over once it has made the very batches that were delivered meanwhile. If
anything else happens, it is dropped. A stream that is not known to be safe to read twice stays.

A slow node can't be told from a stream that is slow everywhere, except by trying. So a standby that
is meant to be quicker is timed on the same batches, and takes over only if it is.
"""

import logging
import math
import time
from collections import Counter
from dataclasses import dataclass
from statistics import fmean, median_low

from rpcloader.errors import worded
from rpcloader.trainer.epochs.reader import Reader, ReadPace, Reason, StreamSource
from rpcloader.trainer.epochs.stream import Stream
from rpcloader.trainer.scheduling.records import DedicatedWorker

logger = logging.getLogger(__name__)

# A standby that is no quicker than the stream would never catch up, unless the epoch waits for it.
_MAX_WAIT_S = 2.0
_GIVE_UP_AFTER_S = 300.0
# A stream moves by a longer replay than this only to go at least twice as fast.
_MAX_REPLAY_S = 60.0
_REVIEW_EVERY_S = 5.0
# A node holds the epoch up if its streams keep it busy for this share of the time.
_BUSY_SHARE = 0.7
# A stream leaves such a node if its batches would take at most this share of the time elsewhere.
_WORTH_MOVING = 0.85
# A standby is given this many timed batches to show that it is quicker.
_TRIAL_BATCHES = 3
# After this long, a node that was slow for a stream is worth trying again.
_FORGET_AFTER_S = 300.0
_USELESS = ReadPace(math.inf, 0.0)


@dataclass
class _Move:
    standby: Reader
    node: str
    gives_up_at: float
    # For a slow stream: how many streams its new node would have, and how long their round may be.
    streams_there: int = 0
    limit_s: float = math.inf
    has_been_waited_for: bool = False


class StreamMoves:
    """One epoch's moves. It swaps streams' readers, so call `advance` only between two batches."""

    def __init__(self, source: StreamSource, streams: list[Stream], placed_among: set[str]) -> None:
        """`placed_among` are the nodes that there were when the streams got their workers."""
        self._deployment, self._results = source.deployment, source.results
        self._streams, self._known_nodes = streams, placed_among
        self._status: object = None
        self._moves: dict[Stream, _Move] = {}
        self._has_run_out_of_epoch = False
        self._timed_since = time.monotonic()
        self._review_at = self._timed_since + _REVIEW_EVERY_S
        self._workers: dict[str, int] = {}
        # Each stream's latest pace on each node, with the time it was seen, and its best anywhere.
        self._seen: dict[tuple[Stream, str], tuple[ReadPace, float]] = {}
        self._best_s: dict[Stream, float] = {}
        self._named_as_slow: set[str] = set()

    @property
    def is_settled(self) -> bool:
        """Whether every move that the epoch's first nodes called for has had its chance."""
        return self._status is not None and not (self._moves or self._has_run_out_of_epoch)

    def advance(self) -> None:
        status, now = self._deployment.status, time.monotonic()
        if status is not self._status and all(stream.reader.node for stream in self._live()):
            self._status = status
            nodes = self._deployment.serving_nodes
            if nodes - self._known_nodes:
                self._even_out()
            self._known_nodes = nodes
        if now >= self._review_at:
            self._review_at = now + _REVIEW_EVERY_S
            if all(stream.reader.timed for stream in self._live()):
                self._leave_slow_nodes(now)
        for stream, move in list(self._moves.items()):
            self._follow(stream, move)

    def _live(self) -> list[Stream]:
        return [stream for stream in self._streams if not stream.cursor.ended]

    def _healthy_nodes(self) -> list[str]:
        return sorted(self._deployment.serving_nodes - self._deployment.status.unwell.keys())

    def _count_streams(self) -> Counter[str]:
        """Counts each node's streams, as they will be once the moves under way have been made."""
        live, moves = self._live(), self._moves
        self._workers |= {stream.reader.node: stream.reader.node_workers for stream in live}
        return Counter(moves[s].node if s in moves else s.reader.node for s in live)

    def _workers_on(self, node: str) -> float:
        return self._workers.get(node) or fmean(self._workers.values())

    def _even_out(self) -> None:
        nodes, counts = self._healthy_nodes(), self._count_streams()

        def load(node: str, more: int = 0) -> float:
            return (counts[node] + more) / self._workers_on(node)

        movable = [s for s in self._live() if s not in self._moves and _is_quick_to_move(s)]
        while movable and nodes:
            stream = max(movable, key=lambda stream: load(stream.reader.node))
            node = min(nodes, key=lambda node: load(node, 1))
            if load(node, 1) >= load(stream.reader.node):
                return
            if not stream.may_run_twice:
                _warn_that_streams_stay(f"{node} has joined")
                return
            movable.remove(stream)
            self._start(stream, Reason.NODE_JOINED, node, counts)

    def _leave_slow_nodes(self, now: float) -> None:
        counts, elapsed_s = self._count_streams(), now - self._timed_since
        paces: dict[Stream, ReadPace] = {}
        holding_up = []
        for stream in self._live():
            node, batches = stream.reader.node, stream.reader.timed
            pace = paces[stream] = stream.reader.take_pace()
            self._seen[stream, node] = pace, now
            self._best_s[stream] = min(max(pace), self._best_s.get(stream, math.inf))
            busy_s = batches * pace.round_s(counts[node], self._workers_on(node))
            if busy_s >= _BUSY_SHARE * elapsed_s and not stream.standbys:
                holding_up.append(stream)
        self._timed_since = now
        for stream in sorted(holding_up, key=lambda stream: max(paces[stream]), reverse=True):
            self._find_quicker_node(stream, paces, counts, now)

    def _find_quicker_node(
        self, stream: Stream, paces: dict[Stream, ReadPace], counts: Counter[str], now: float
    ) -> None:
        own = stream.reader.node

        def round_s(node: str) -> float:
            """Estimates the stream's time there, from its own batches or else from others'."""
            load = counts[node] + 1, self._workers_on(node)
            pace, seen_at = self._seen.get((stream, node), (_USELESS, -math.inf))
            if now < seen_at + _FORGET_AFTER_S:
                return pace.round_s(*load)
            if there := [pace for other, pace in paces.items() if other.reader.node == node]:
                return median_low(pace.round_s(*load) for pace in there)
            # The best time is doubled, so that a stream's usual ups and downs start no trial.
            own_best = ReadPace(2 * self._best_s[stream], 0.0).round_s(*load)
            return min(own_best, median_low(pace.round_s(*load) for pace in paces.values()))

        own_s = paces[stream].round_s(counts[own], self._workers_on(own))
        limit_s = own_s * (_WORTH_MOVING if _is_quick_to_move(stream) else 0.5)
        node = min((each for each in self._healthy_nodes() if each != own), key=round_s, default="")
        if not node or round_s(node) > limit_s:
            return
        if stream.may_run_twice:
            move = self._start(stream, Reason.SLOW, node, counts)
            move.streams_there, move.limit_s = counts[node], limit_s
        elif round_s(node) < own_s / 2 and own not in self._named_as_slow:
            self._named_as_slow.add(own)
            _warn_that_streams_stay(f"those on {own} are holding the loader up")

    def _start(self, stream: Stream, reason: Reason, node: str, counts: Counter[str]) -> _Move:
        counts[stream.reader.node] -= 1
        counts[node] += 1
        standby = stream.start_standby(reason, DedicatedWorker(node=node), stream.cursor)
        replay_s = 0.0 if stream.can_jump else stream.replay_s
        gives_up_at = time.monotonic() + _GIVE_UP_AFTER_S + replay_s
        move = self._moves[stream] = _Move(standby, node, gives_up_at)
        return move

    def _follow(self, stream: Stream, move: _Move) -> None:
        """Takes a move one step further: its standby catches up, takes over or is dropped."""
        standby, now = move.standby, time.monotonic()
        if standby not in stream.standbys:  # Another standby has rescued the stream since.
            del self._moves[stream]
            return
        if stream.cursor.ended or stream.error or now > move.gives_up_at:
            self._has_run_out_of_epoch |= stream.cursor.ended
            self._give_up(stream, move, _USELESS, "")
            return
        matches = standby.catch_up(stream.cursor)
        is_promising = standby.cursor.delivered > standby.first_batch and _is_quick_enough(move)
        if matches is None and is_promising:
            matches = self._wait_once(stream, move)
        if matches is False:
            self._give_up(stream, move, _USELESS, "did not make the same batches")
        elif matches and is_promising and stream.is_in_step:
            self._finish(stream, move)
        elif not is_promising and standby.timed >= _TRIAL_BATCHES:
            self._give_up(stream, move, standby.pace, "was no quicker")

    def _wait_once(self, stream: Stream, move: _Move) -> bool | None:
        """Holds the epoch up for a standby that is nearly there, and returns its `catch_up`."""
        standby, cursor, until = move.standby, stream.cursor, time.monotonic() + _MAX_WAIT_S
        batch_s = standby.pace.work_s if standby.timed else stream.replay_s / cursor.delivered
        behind_s = (cursor.delivered - standby.cursor.delivered) * batch_s
        if not move.has_been_waited_for and behind_s < _MAX_WAIT_S / 2:
            move.has_been_waited_for = True
            self._deployment.wait(
                self._results,
                lambda: standby.catch_up(cursor) is not None or time.monotonic() > until,
                lambda: f"stream {stream.index} to move to {move.node}",
            )
        return standby.catch_up(cursor)

    def _finish(self, stream: Stream, move: _Move) -> None:
        old = stream.reader.node
        logger.info("stream %d moves from %s to %s", stream.index, old, move.node)
        if move.standby.reason is Reason.SLOW and old not in self._named_as_slow:
            self._named_as_slow.add(old)
            logger.warning("%s is holding the loader up, so streams move to quicker nodes", old)
        stream.swap_in(move.standby)
        del self._moves[stream]

    def _give_up(self, stream: Stream, move: _Move, pace: ReadPace, finding: str) -> None:
        if finding:
            text = "stream %d stays on %s, since %s %s"
            logger.info(text, stream.index, stream.reader.node, move.node, finding)
        self._seen[stream, move.node] = pace, time.monotonic()
        stream.drop(move.standby)
        del self._moves[stream]


def _is_quick_to_move(stream: Stream) -> bool:
    return stream.can_jump or stream.replay_s < _MAX_REPLAY_S


def _is_quick_enough(move: _Move) -> bool:
    standby = move.standby
    if standby.reason is not Reason.SLOW:
        return True
    load = move.streams_there, standby.node_workers
    return standby.timed > 0 and standby.pace.round_s(*load) <= move.limit_s


def _warn_that_streams_stay(although: str) -> None:
    logger.warning(
        "streams stay where they are for this pass, although %s, as a second reader could use up "
        "their samples. If that is safe, %s.",
        although,
        worded("pass trust_state=True"),
    )
