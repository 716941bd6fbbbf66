"""The processes that run the user's code. The main thread of each runs a CommandLoop.

The fork server has torch imported and nothing else. A fork of it that has applied a deployment's
build steps is a template, and holds the dataset in its NodeHost. A fork of a template becomes a
Worker, which answers requests and leaves large results in regions of shared memory.
"""
