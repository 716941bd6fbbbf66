"""The caller's side of a pool, and the only code that talks to its I/O thread.

A WorkerPool holds PoolConnections, which start and stop that thread. BuildSteps say how to make one
version of a dataset, and a Deployment puts them on all nodes until it is closed or collected. Tasks
go in through a ResultQueue, and their outcomes are unpickled here. It all runs on the caller's
thread, except that a thread of its own resolves Futures.

An InlineLoop takes the IOLoop's place to load in this process. `elastic` gives an IOLoop a Supply
of nodes, which sees that loop through a PoolView.
"""
