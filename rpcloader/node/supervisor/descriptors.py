"""How the supervisor shares out its limit on open files, so that no one use can starve the rest."""

import resource

# This many are set aside for the supervisor's own sockets, pipes and files.
_OWN = 20
# A process takes three descriptors, and the rest are for its regions of shared memory.
_PER_PROCESS = 6
_MAX_UNAUTHENTICATED = 128
# These are the fork server, the templates of a handle and a loader, and two probing workers.
_PROCESSES_BESIDE_WORKERS = 5


def _limit() -> int:
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 1 << 20 if soft == resource.RLIM_INFINITY else soft


def max_unauthenticated() -> int:
    """Returns how many connections that have yet to prove the key each of the two ports keeps."""
    return max(4, min(_MAX_UNAUTHENTICATED, _limit() // 16))


def max_processes() -> int:
    return (_limit() - _OWN - 2 * max_unauthenticated()) // _PER_PROCESS


def max_workers() -> int:
    return max(1, max_processes() - _PROCESSES_BESIDE_WORKERS)
