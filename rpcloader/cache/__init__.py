"""`cached`: keeps the results of a pure function once for each node.

Whichever process calls the function, usually a worker, does the work:

    function      `cached` itself
    call          one call: its key, the lookup, and on a miss the decision to keep the result
    keys/         the key, which is a digest of whole objects
    recording     what a miss reads from outside Python, and whether all of that was seen
    draws         whether a miss drew random numbers
    entry, images a result as bytes
    hit_rate      the trainer's warning about a second epoch without hits
    node_cache    this process's way to the two `stores/`
"""
