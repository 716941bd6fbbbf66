"""What our processes need from the operating system, such as an event loop, forks and limits.

Nothing here imports torch or knows about rpcloader's messages.
"""
