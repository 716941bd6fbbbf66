"""The trainer's decisions, as pure state machines. The I/O thread owns and runs them.

Deployments and its Rollouts decide which nodes serve a dataset: each node's Replica is built,
compared with the others and then admitted to the deployment's ReplicaSet. The Scheduler decides
what those replicas do: it tries each Task of a TaskQueue in Attempts until one gives a result.
The two meet only in placement.py, whose functions keep the ReplicaSet up to date.

After a failure, blame.py decides whether to try again, wait or raise. A node's Health records the
attempts that failed there and worked elsewhere, and rests the node when there are too many.
"""
