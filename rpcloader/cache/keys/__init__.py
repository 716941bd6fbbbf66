"""Makes a call's key, in whichever process calls a cached function.

fingerprint   the two halves of a key, made by `digest_data` and `digest_code`
watch         tells when a function's half has to be made again
bytecode      what code reads
libraries     whether code is installed, or the user's
files         whether a file has changed
"""
