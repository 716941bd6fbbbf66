"""Lightning reads one batch ahead of a loader with no length, and saves its state after that."""

import sys
import traceback


def holds_untrained_batch() -> bool:
    """Whether the caller is Lightning's fit loop, checkpointing with such a batch in hand."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").endswith(".loops.fit_loop"):
            fetcher = getattr(frame.f_locals.get("self"), "_data_fetcher", None)
            return frame.f_code.co_name == "on_save_checkpoint" and bool(
                getattr(fetcher, "batches", None)
            )
    return False
