"""A RemoteModule's half in its dedicated worker.

The one HostedModule there holds the real module, its optimizers, and the autograd graph of each
forward until the backward that uses it up.
"""
