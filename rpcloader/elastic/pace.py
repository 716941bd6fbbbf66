"""All of a pool's intervals and time limits."""

import os
from typing import NamedTuple

from rpcloader.system.text import number_in

_SCALE_VARIABLE = "RPCLOADER_POOL_TIME_SCALE"


class Pace(NamedTuple):
    """The times, in seconds. docs/pools.md states the main ones to the user."""

    # The interval between a member's reports, and between the manager's turns.
    beat_s: float = 1.0
    # A member or a manager that has written nothing for this long is gone.
    silence_s: float = 60.0
    # How often SLURM is asked: while a job is starting or in trouble, and otherwise.
    busy_poll_s: float = 5.0
    calm_poll_s: float = 30.0
    # How often it is asked once all jobs have long been queued. A job that starts says so itself.
    queued_poll_s: float = 120.0
    # The loading time that one measurement covers.
    window_s: float = 10.0
    # How long a dataset's needs are remembered, and a node that nothing uses is waited for.
    memory_s: float = 3600.0
    # How long a step that was undone is not tried again, the first time.
    hold_s: float = 1800.0
    # A successor is asked for this long before a time limit, on top of the time in the queue.
    handover_s: float = 120.0
    # How long a running job's launcher may take to listen.
    start_s: float = 300.0
    # A node that has served for this long has started well. One that is of no use for this long
    # is replaced.
    proof_s: float = 60.0
    # How soon a long queue or a silent manager is mentioned, and the pause after a refusal or
    # failed starts.
    patience_s: float = 60.0
    # How long a trainer with no node waits for refusals or failed starts to end, and a manager
    # for a member that is alive but silent.
    give_up_s: float = 600.0


def pace_from_environment() -> Pace:
    text = os.environ.get(_SCALE_VARIABLE, "1")
    scale = number_in(text)
    if not 0.05 <= scale <= 100:
        raise ValueError(f"${_SCALE_VARIABLE} is {text!r}; set it to a number from 0.05 to 100")
    return Pace(*(seconds * scale for seconds in Pace()))


def span(seconds: float) -> str:
    """Words a duration for a message."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
