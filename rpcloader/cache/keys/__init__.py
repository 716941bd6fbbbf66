"""Makes a call's key, in whichever process calls a cached function.

digest        hashes objects, and the code and globals that they lead to
watch         tells when a function's digest has to be made again
settings      the settings of libraries and of the process that a key covers
libraries     the versions of the installed packages
files         whether a file or an environment variable has changed
"""
