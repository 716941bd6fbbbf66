"""RemoteDataLoader, on the caller's thread.

At each `iter()`, DatasetVersions finds or makes the deployment for the dataset as it now is, and
LoaderProgress starts an epoch: a new one, or that of a PendingResume. A LoaderIterator hands out
its batches, through a DeviceTransfer, and a Recorder keeps the figures for `stats()`.
"""
