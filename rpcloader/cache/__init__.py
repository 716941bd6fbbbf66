"""`cached`: keeps the results of a pure function once for each node.

Whichever process calls the function, usually a worker, does the work:

    function      `cached` itself
    call          a call: key, lookup, and on a miss the checks that the call was pure
    fingerprint   the two halves of a key, made by `digest_data` and `digest_code`
    watch         tells when a function's half has to be made again
    recording     the files and environment variables that a miss reads
    bytecode, libraries, files, draws
                  what code reads; whose code it is; whether a file has changed; generators
    entry, images a result as bytes
    node_cache    this process's way to the two stores

The stores import no torch, because the supervisor's `CacheKeeper` shares them. It sets how much
they may hold and does all of the evicting.

    memory        one anonymous file for the node, used without locks
    disk          a private folder, with a file for each entry
    record        how an entry lies in either
"""
