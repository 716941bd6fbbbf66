"""RemoteDataset, on the caller's thread.

The handle passes everything to its DatasetBackend. Until it is closed, the backend has one
deployment of the dataset as it now stands. A change adds a build step and deploys the result.
"""
