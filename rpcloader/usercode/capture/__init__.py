"""Finds what a node needs besides a pickle. It runs on the caller's thread.

`user_modules` collects the source of modules that are not installed. A GlobalsFinder then follows
the names that the pickled code uses, to the globals and class attributes that it can read.
SentGlobals remembers a ValueFingerprint of each, so that a later epoch sends only what has changed.
"""
