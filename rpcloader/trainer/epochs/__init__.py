"""One pass over a dataset, on the caller's thread.

A MapEpoch, in `map_style`, draws indices ahead and makes a task of each batch. An IterableEpoch
reads from one stream for each of torch's would-be workers. Their positions, EpochIndices and
StreamProgress, count only what was delivered, and outlive the epoch so that it can be saved.
"""
