"""Pools that get their own nodes: SlurmPool, RayPool and SshPool.

    each rank                   the pool's folder      one process for all ranks
    Meter -> Member -- report -->  members/   ------>  Manager: Gauge -> Policy, with its Sizer
             Member <-- state ---  manager-N/ <------     |
    I/O thread <--- addresses ---  nodes/     <------  Provider -> jobs, each with a launcher

A **job** is one allocation from SLURM or Ray, or one ssh host, and runs one node. A **member** is a
process that uses the pool. The first member starts the **manager**, which alone submits and cancels
jobs. It is a process of its own, so it cancels them however the members end, and it needs no signal
handler in the user's program. It imports no torch.

`load`, `sizing` and `policy` make the decisions, and have no files, threads or clock. `provider`
is what a scheduler must do, and `providers/` has SLURM, Ray and ssh. `ssh/` prepares a host, and
`orders` checks the user's arguments.
"""
