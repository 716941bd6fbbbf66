"""What any process of ours needs from the operating system: an event loop, and its limits.

Nothing here imports torch or knows about rpcloader's messages.
"""
