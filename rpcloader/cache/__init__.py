"""`cached`: keeps the results of a pure function once for each node.

Whichever process calls the function, usually a worker, does the work:

    function      `cached` itself
    call          a call: key, lookup, and on a miss the checks that the call was pure
    keys/         the key
    recording     the files and environment variables that a miss reads
    draws         whether a miss drew random numbers
    entry, images a result as bytes
    node_cache    this process's way to the two `stores/`
"""
