"""A pool's I/O thread, and its helper threads.

IOLoop is the thread. Membership knows the Nodes that the pool wants, and has a thread dial each one
that is absent. A connected one has a NodeLink, with a thread for each direction of its data
connection. ReplicaIO and TaskIO turn messages into events for `scheduling`, and its actions into
messages. Other threads see only the PoolStatus that the loop publishes, and each Task's outcome.
"""
