"""Makes a flag of `rpcloader run` from each keyword's type, so a new option needs nothing here."""

import argparse
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from rpcloader.net.pool_options import PoolOptions
from rpcloader.node.arguments import byte_count, worker_count
from rpcloader.run.options import KEYWORDS, Keyword, flag_of

# A keyword without an entry gets a pointer to the reference.
_HELP = {
    "all_loaders": "also serve loaders with num_workers=0",
    "key_file": "default: $RPCLOADER_KEY_FILE, else rpcloader/key in your config folder",
    "compress": "default: compress batches without loss when that helps",
    "fast_paths": "run the libraries' own decoders and transforms, and keep no decoded images",
    "forward_output": "leave the workers' output in the launchers' logs",
    "min_nodes": f"how many nodes the first batch waits for (default: {PoolOptions.min_nodes})",
    "connect_timeout": "how long to wait while there is no node; it may be inf (default: "
    f"$RPCLOADER_CONNECT_TIMEOUT, else {PoolOptions.connect_timeout:g})",
    "node_timeout": "the silence after which a node or the trainer is given up "
    f"(default: {PoolOptions.node_timeout:g})",
    "max_buffer_bytes": "the trainer's memory for batches "
    f"(default: {PoolOptions.max_buffer_bytes / 2**30:g}G)",
    "prefetch_factor": "the batches in flight for each worker (default: as the link needs)",
    "multiprocessing_context": "with 'spawn', each worker builds its own dataset",
    "env": "an environment variable to send as well, or a pattern such as 'AWS_*'; repeatable",
    "per_node": "an environment variable, or a global such as config.ROOT, that keeps each node's "
    "own value; repeatable",
    "ship": "an installed module or package to send to the nodes as source; repeatable",
    "setup": "a function of no arguments, to run on each node before the dataset is unpickled",
    "encrypt": "default: encrypt, except to a node that this run starts on this machine",
    "verify": "don't compare the nodes' samples with the trainer's, or with each other",
    "max_message_bytes": "the largest batch or dataset "
    f"(default: {PoolOptions.max_message_bytes / 2**30:g}G); launchers have the same flag",
    "seeding": "'worker' gives exactly torch's random draws, on num_workers workers; 'batch' uses "
    "the whole pool; 'sample' also lets workers share a batch (default: auto, which is 'worker' "
    "for a dataset that depends on its worker, and otherwise 'batch')",
    "num_workers": "replaces every loader's num_workers: the number of streams, or of torch's "
    "workers",
    "lookahead": "the most batches that a sampler may be drawn ahead of the delivered ones",
    "skip_errors": "how many samples that fail on every node an epoch may leave out",
    "trust_state": "the streams' state_dict() is complete, so they may be moved and recovered "
    "by it",
}


def add_keyword_flags(parser: argparse.ArgumentParser) -> None:
    """Each flag's value is None unless it is given, so that the keyword keeps its own default."""
    for name, keyword in KEYWORDS.items():
        is_on = keyword.default is True
        text = f"{'turns off' if is_on else 'sets'} the option {name}; see docs/reference.md"
        flag = flag_of(f"no_{name}" if is_on else name)
        parser.add_argument(flag, dest=name, help=_HELP.get(name, text), **_reading(name, keyword))


def given(arguments: argparse.Namespace, keywords: Iterable[str]) -> dict[str, Any]:
    return {name: value for name in keywords if (value := getattr(arguments, name)) is not None}


def _reading(name: str, keyword: Keyword) -> dict[str, Any]:
    """Returns the arguments of `add_argument` that say how the flag is read."""
    is_union = get_origin(keyword.kind) in (Union, UnionType)
    kinds = [k for k in (get_args(keyword.kind) if is_union else [keyword.kind]) if k != NoneType]
    if isinstance(keyword.default, bool):
        return {"action": "store_const", "const": not keyword.default}
    if bool in kinds:
        return {"action": argparse.BooleanOptionalAction}
    kind = get_origin(kinds[0]) or kinds[0]
    if kind is Literal:
        return {"choices": get_args(kinds[0])}
    if kind is tuple:
        return {"action": "append", "type": _name, "metavar": "NAME"}
    if kind is int and name.endswith("_bytes"):
        return {"type": byte_count, "metavar": "SIZE"}
    if name in ("num_workers", "prefetch_factor"):
        return {"type": worker_count, "metavar": "N"}
    return _READINGS[kind]


def _name(text: str) -> str:
    if not text or "=" in text:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a name; export the variable, and give its name alone"
        )
    return text


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, from 0 up")
    return int(text)


def _function_name(text: str) -> str:
    if not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", text):
        raise argparse.ArgumentTypeError(f"{text!r} names no function; write module:function")
    return text


def _absolute(path: str) -> str:
    """The command may change its folder before it uses the path."""
    return str(Path(path).expanduser().absolute())


_READINGS: dict[object, dict[str, Any]] = {
    int: {"type": _count, "metavar": "N"},
    float: {"type": float, "metavar": "SECONDS"},
    str: {"metavar": "TEXT"},
    Path: {"type": _absolute, "metavar": "PATH"},
    Callable: {"type": _function_name, "metavar": "MODULE:FUNCTION"},
}
