"""A node's decisions, on the supervisor's main thread. No sockets, processes or clocks.

FairShare says which attempt starts next on the node, each replica's WorkerGroup on which worker,
and the SlotTuner how many workers the node should run. A NodeAttempt waits, runs, and then holds
its result. A WorkerState is the record of one worker process.
"""
