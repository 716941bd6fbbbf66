"""Gives a node what a forked worker would have inherited: the user's modules and their state.

`capture` runs in the trainer and `restore` on the node. What passes between them is one build step,
payload.steps.Environment.
"""
