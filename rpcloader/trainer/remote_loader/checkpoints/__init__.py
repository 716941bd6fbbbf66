"""Resumes a loader from a checkpoint, on the caller's thread.

`epochs.checkpoint_format` says what a checkpoint holds, and `fitting` whether it suits a loader.
A loaded state is a PendingResume until its epoch starts. EpochNumbers shows in which epoch the
training loop has resumed, and `redeal` shares out the rest of that epoch for another world size or
batch size.
"""
