"""Looks into the user's objects and code without running them. Both sides use it.

object_graph  walks from an object to its parts
functions     tells code from data, and finds the function inside a decorator
bytecode      the names that compiled code uses, and a digest of it
source        the imports in a module's source
ownership     tells the user's code from installed code
"""
