"""Tells whether two processes made the same object, from its pickle and its buffers.

These functions keep no state, and run wherever payloads are packed.
"""
