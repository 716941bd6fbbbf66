"""A pool's I/O thread, and the threads that block for it.

IOLoop is the thread. Membership knows the Nodes that the pool wants. It has a thread dial each one
that is absent, and another follow the announce folders. A connected one has a NodeLink, which sends
tensors by one of two transports: the data connection, with threads to send, receive and decrypt, or
else chunks among the messages. ReplicaIO and TaskIO turn messages into events for `scheduling`, and
its actions into messages. Other threads see only the PoolStatus that the loop publishes, each
Task's outcome, and the queues of warnings and output.
"""
