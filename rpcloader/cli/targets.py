"""Turns WORKERS on the command line into the addresses to ask."""

import os
import sys

from rpcloader.errors import RpcLoaderError
from rpcloader.net.addresses import WORKERS_VARIABLE, Address, WorkerList, parse_workers
from rpcloader.net.discovery import look_up, read_announced

_ABOUT_LOCAL = "'local' is a node that each trainer starts for itself, and has no address to ask"


def parse_targets(words: list[str]) -> WorkerList:
    try:
        workers = parse_workers(words or None)
    except ValueError as error:
        raise RpcLoaderError(str(error)) from error
    if workers is None:
        raise RpcLoaderError(
            f"no nodes are named. Give WORKERS, such as node01:6543, or set ${WORKERS_VARIABLE}."
        )
    if workers.inline:
        raise RpcLoaderError("'inline' loads in the trainer's own process, with no node to ask.")
    if workers.local is not None:
        if not (workers.addresses or workers.may_grow):
            raise RpcLoaderError(f"{_ABOUT_LOCAL}. Name a launcher, or see loader.stats().")
        print(f"rpcloader: {_ABOUT_LOCAL}; skipping it", file=sys.stderr)
    return workers


def find_addresses(workers: WorkerList) -> tuple[list[Address], list[str]]:
    """Returns the present nodes, and what is wrong with each folder or name that gives none."""
    addresses, problems = list(workers.addresses), []
    for folder in workers.folders:
        try:
            announced = read_announced(folder)
        except (ValueError, OSError) as error:
            problems.append(str(error))
            continue
        addresses += announced
        if not announced:
            problems.append(
                f"no launcher is announced in {folder}; start one with --announce and that folder"
                if os.path.exists(folder)
                else f"{folder} doesn't exist; check the path, or start a launcher with --announce"
            )
    for name in workers.dns_names:
        try:
            found = look_up(name)
        except ValueError as error:
            problems.append(str(error))
            continue
        addresses += found
        if not found:
            problems.append(f"{name.host} has no address; check the name, or start its launchers")
    return list(dict.fromkeys(addresses)), problems
