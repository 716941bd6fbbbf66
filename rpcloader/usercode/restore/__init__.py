"""Puts the trainer's modules, variables and settings in place, in a node's child process.

Source is imported from memory when it is first asked for. A variable waits until its module has
been imported, and is then assigned.
"""
