"""`rpcloader check --path` and `--import`: compares what a node's workers find with this machine.

Only a worker can tell, so these steps connect as a trainer does, and import torch.
"""

import concurrent.futures
import importlib
import os
from collections.abc import Iterator, Sequence
from importlib import metadata
from typing import NamedTuple

from rpcloader.errors import RpcLoaderError
from rpcloader.net.addresses import Address
from rpcloader.net.keys import Key
from rpcloader.system.text import without_build

_ANSWER_WAIT_S = 120.0


class Needs(NamedTuple):
    paths: Sequence[str] = ()
    modules: Sequence[str] = ()


class Sighting(NamedTuple):
    """What one machine has of a path or a module."""

    step: str
    name: str
    is_found: bool
    # The path's size or the module's version, or else the error.
    text: str


def survey(needs: Needs) -> list[Sighting]:
    """Looks at each path and module. This runs on each node, and on this machine."""
    return [*map(_look_at_path, needs.paths), *map(_look_at_module, needs.modules)]


def survey_node(needs: Needs, address: Address, key: Key) -> list[Sighting]:
    """Runs `survey` in a worker of that node. Raises RpcLoaderError if it can't."""
    from rpcloader.trainer.client.pool import WorkerPool

    pool = WorkerPool(str(address), key_file=key.path, ship=False, forward_output=False)
    try:
        return pool.submit(survey, needs).result(_ANSWER_WAIT_S)
    except concurrent.futures.TimeoutError:
        raise RpcLoaderError(f"no answer in {_ANSWER_WAIT_S:g} s; does a mount hang?") from None
    finally:
        pool.close()


def _look_at_path(path: str) -> Sighting:
    try:
        if os.path.isdir(path):
            text = f"a folder of {len(os.listdir(path))} entries"
        else:
            with open(path, "rb", opener=lambda *how: os.open(how[0], os.O_NONBLOCK)) as file:
                text = f"a file of {os.fstat(file.fileno()).st_size} bytes"
    except OSError as error:
        return Sighting("path", path, False, str(error.strerror))
    return Sighting("path", path, True, text)


def _look_at_module(name: str) -> Sighting:
    try:
        importlib.import_module(name)
    except Exception as error:  # A broken installation may raise anything.
        return Sighting("import", name, False, f"{type(error).__name__}: {error}")
    return Sighting("import", name, True, ", ".join(_versions_of(name)) or "no version")


def _versions_of(name: str) -> Iterator[str]:
    for package in sorted(set(metadata.packages_distributions().get(name.partition(".")[0], ()))):
        yield f"{package} {without_build(metadata.version(package))}"
