"""RemoteDataLoader, and the LoaderCore that runs its epochs, on the caller's thread.

At each `iter()`, DatasetVersions finds or makes the deployment for the dataset as it now is, and
LoaderProgress starts an epoch: a new one, or one from `checkpoints`. A LoaderIterator hands out its
batches, through a DeviceTransfer. A Recorder keeps the figures for `stats()`, and a BatchHistory
what `replay()` needs. `profiling` makes batches of its own, apart from any epoch.
"""
