"""A loader's saved state, and the way back from one. On the caller's thread.

`checkpoint_format` says what a state holds and whether it fits a loader. A loaded one is a
PendingResume until its epoch starts. EpochNumbers shows in which epoch the training loop has
resumed, and `redeal` shares out the rest of that epoch for another world size or batch size.
"""
