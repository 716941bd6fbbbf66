"""The schedulers that a pool can get nodes from. The manager's PROVIDER_KINDS lists them.

Each has a Provider, which runs on the manager's main thread. `slurm_job` and Ray's DataNode run
inside a job, where they start the launcher. `sbatch_flags` checks the user's flags.
"""
