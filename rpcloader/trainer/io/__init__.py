"""A pool's I/O thread, and the threads that block for it.

IOLoop is the thread. Membership knows the WantedNodes. It starts a thread to dial each node that is
absent, and others to follow the announce folders. A connected node has a NodeLink, whose tensors
take one of two routes: the data connection, with threads to send, receive and decrypt, or else
chunks among the messages. ReplicaIO and TaskIO turn messages into events for `scheduling`, and its
actions into messages. Other threads see only the PoolStatus that the loop publishes, each Task's
outcome, and the queues of warnings and output.
"""
