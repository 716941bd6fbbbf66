"""A RemoteModule's half in its dedicated worker.

The one HostedModule there holds the real module, its optimizers, and the autograd graph of each
forward until the backward that uses it up. An optimizer's step with a closure runs on a Stepper's
thread, so that the main one can answer the closure's calls.
"""
