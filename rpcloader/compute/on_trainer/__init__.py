"""A RemoteModule's half in the trainer, on whichever thread calls it, one call at a time.

The module, its optimizers and its live graphs share a Proxy, which sends calls to a ModuleProcess.
That process is open, closed or lost. A lost one is never replaced, as its weights are gone.
"""
