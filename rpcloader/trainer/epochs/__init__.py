"""One pass over a dataset, on the caller's thread.

A MapEpoch, in `map_style`, draws indices ahead and makes a task of each batch. An IterableEpoch
reads a Stream for each of torch's would-be workers, each through a Reader on some node. What either
has delivered is one immutable Position, which `checkpoint_format` can describe at any moment.
"""
