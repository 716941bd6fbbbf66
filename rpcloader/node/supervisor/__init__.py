"""The supervisor: the launcher's own process, whose main thread never blocks.

It owns the ports and has a Session for each trainer. A session holds a NodeReplica for each of that
trainer's deployments, which is first building and then ready. A NodeAttempt waits, runs on a
worker, and then holds its result in a SharedRegion until the trainer releases it. `scheduling`
decides what runs when.

Work that can block runs on other threads, which touch no session: evicting from the cache,
answering a request for metrics, and announcing the node. The supervisor imports no torch and runs
no user code, so it starts at once and always answers.
"""
