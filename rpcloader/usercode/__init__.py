"""The user's code: how it gets to a node, and how it is run.

`capture` runs in the trainer and `restore` on the node, and together they give it what a forked
worker would have inherited. What passes between them is one build step, payload.steps.Environment.
`loading` then builds the dataset and loads from it.
"""
