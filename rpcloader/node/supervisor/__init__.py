"""The supervisor: the launcher's own process, with one thread that never blocks.

It owns the ports and has a Session for each trainer. A session holds a NodeReplica for each of that
trainer's deployments, which is first building and then ready. A NodeAttempt waits, runs on a
worker, and then holds its result in a SharedRegion until the trainer releases it.

Two pure classes make the decisions: FairShare says which attempt starts next on the node, and each
replica's WorkerGroup says on which worker. The supervisor imports no torch and runs no user code,
so it starts at once and always answers.
"""
