"""The schedulers that a pool can get nodes from. `kinds` lists them.

Each has a Provider, which runs on the manager's main thread. `slurm_job` and Ray's DataNode run
inside a job, where `launcher` starts the node. `sbatch_flags` checks the user's flags.
"""
