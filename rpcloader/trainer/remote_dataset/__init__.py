"""RemoteDataset, on the caller's thread.

The handle passes everything to its DatasetBackend. That is open, and has one deployment for the
dataset as it now stands, or it is closed. A change adds a build step and deploys the result.
"""
