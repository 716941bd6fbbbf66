"""Where a node keeps entries. Its child processes read and add them, and none evicts.

The stores import no torch, because the supervisor's `CacheKeeper` shares them. It sets how much
they may hold and does all of the evicting.

    memory        one anonymous file for the node, used without locks
    disk          a private folder, with a file for each entry
    record        how an entry lies in either
"""
