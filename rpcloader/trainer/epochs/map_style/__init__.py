"""An epoch over a map-style dataset, on the caller's thread.

A MapEpoch has a BatchRequests draw ahead from the sampler. PoolBatches then gives each batch to
any worker of the pool, with seeds that `generator_keys` works out. For a dataset that depends on
its worker, as `probing` finds out, WorkerBatches gives them to torch's own workers in turn.
Before the first batch goes out, a TrainerCheck compares the nodes with a fork of the trainer.
"""
