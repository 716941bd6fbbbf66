"""Moves Lightning's count of an epoch's batches, for a resume at another world or batch size.

Lightning ends an epoch, and validates, when that count reaches the loader's length. The count comes
from the checkpoint and the length from the new loader, so the epoch would end too early or late.
"""

import math
from typing import Any

from rpcloader.trainer.epochs import checkpoint_format
from rpcloader.trainer.epochs.sampling import Loader
from rpcloader.trainer.remote_loader.checkpoints import redeal
from rpcloader.trainer.remote_loader.checkpoints.resume import PendingResume


def align(loop: Any, loader: Loader, pending: PendingResume) -> bool:
    """Adjusts a restarting fit loop's count. Returns True if the epoch has no batch left."""
    batches, draws = loop.epoch_loop.batch_progress, pending.state["draws"]
    limit = _limit_set_by(loader, loop._combined_loader)
    if limit is None:
        return False
    if batches.is_last_batch and not checkpoint_format.is_mid_epoch(pending.state):
        _set_count(batches, limit)
    if not (draws and draws["deal"]):
        return False
    left, length = redeal.batches_left(draws), len(loader)
    batches.is_last_batch = not left
    if not left:
        _set_count(batches, limit)
        pending.state = checkpoint_format.end_epoch(pending.state)
        # Lightning steps these schedulers in an epoch's last step, which this epoch now lacks.
        loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        return True
    if limit < length and isinstance(loop.trainer.limit_train_batches, int):
        done = max(batches.current.processed, limit - left)  # An integer limit counts steps.
    else:
        done = length - left
    _set_count(batches, min(done, limit - 1))
    return False


def _limit_set_by(loader: Loader, combined: Any) -> int | None:
    """Returns the epoch's number of batches, if that is finite and this loader decides it."""
    limits = combined.limits
    own = next(n for n, known in zip(limits, combined.flattened, strict=True) if known is loader)
    overall = min(limits) if combined._mode == "min_size" else max(limits)
    return int(own) if own == overall and 0 < own < math.inf else None


def _set_count(batches: Any, processed: int) -> None:
    """Shifts all four counts alike, as their differences say where in a step the loop was."""
    count, shift = batches.current, processed - batches.current.processed
    for stage in ("ready", "started", "processed", "completed"):
        setattr(count, stage, getattr(count, stage) + shift)
