"""Names each version of a dataset, alike on the ranks of one job that build it alike.

In such a job a key is a hash of the last key and the new step. Elsewhere it is random.
"""

import hashlib
import uuid
from collections import Counter

from rpcloader.payload.comparison.canonical import canonical
from rpcloader.payload.pickling import Payload, pack_request
from rpcloader.payload.steps import PER_RANK_VARIABLES, Environment
from rpcloader.torch_compat import torch_internals
from rpcloader.torch_compat.ranks import job_name

# A dataset that is made again is built again, since its files may have changed.
_times_made: Counter[str] = Counter()


def after(key: str, step: Payload, same_on_all_ranks: Payload | None) -> str:
    job = job_name()
    if not job:
        return uuid.uuid4().hex
    payload = same_on_all_ranks or step
    digest = hashlib.sha256(f"{job} {key}".encode() + canonical(payload.head))
    for buffer in payload.buffers:
        digest.update(buffer.data.data)
    content = digest.hexdigest()
    if same_on_all_ranks:
        return content
    # One rank may have changed the files and then met the others at a barrier.
    content += f"-{torch_internals.collectives_so_far()}"
    _times_made[content] += 1
    return f"{content}-{_times_made[content]}"


def joined(first: str, second: str) -> str:
    return hashlib.sha256(f"{first} {second}".encode()).hexdigest()


def without_rank(environment: Environment) -> Payload | None:
    if not job_name():
        return None
    settings = environment.settings
    settings = settings._replace(
        environ={n: v for n, v in settings.environ.items() if n not in PER_RANK_VARIABLES},
        group=settings.group and (0, settings.group[1]),
    )
    variables = [each._replace(head=canonical(each.head)) for each in environment.variables]
    return pack_request((repr(environment.modules), settings, variables))
