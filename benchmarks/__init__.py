"""rpcloader beside torch's DataLoader and RPCDataloader. Linux only; run from the repo's root.

The data side is held to one core and the trainer to another. Contenders take turns in each round,
so that a noisy machine slows them alike: trust the ratios more than the figures.
"""
