"""What rpcloader must do exactly as torch does: seeding, lengths, ranks and private names.

Used by the trainer and by a node's child processes.
"""
