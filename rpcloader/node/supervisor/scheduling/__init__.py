"""A node's decisions, made on the supervisor's main thread without sockets, processes or clocks.

FairShare decides which attempt starts next on the node, and each replica's WorkerGroup decides on
which worker. The SlotTuner decides how many workers the node should run. A NodeAttempt waits, runs,
and then holds its result. A WorkerState is the record of one worker process.
"""
