"""The flags of `rpcloader run` that stand for keywords of WorkerPool and RemoteDataLoader."""

import argparse
from typing import Any

from rpcloader.node.arguments import byte_count, worker_count

POOL_KEYWORDS = ("env", "per_node", "ship", "encrypt", "verify", "max_message_bytes")
LOADER_KEYWORDS = ("seeding", "num_workers", "lookahead", "trust_state")


def add_keyword_flags(parser: argparse.ArgumentParser) -> None:
    """Each is None unless it is given, so that the keyword keeps its own default."""
    parser.add_argument(
        "--env",
        action="append",
        type=_name,
        metavar="NAME",
        help="an environment variable to send as well, or a pattern such as 'AWS_*'; repeatable",
    )
    parser.add_argument(
        "--per-node",
        action="append",
        type=_name,
        metavar="NAME",
        help="an environment variable, or a global such as config.ROOT, that keeps each node's "
        "own value; repeatable",
    )
    parser.add_argument(
        "--ship",
        action="append",
        metavar="MODULE",
        help="an installed module or package to send to the nodes as source; repeatable",
    )
    parser.add_argument(
        "--encrypt",
        action=argparse.BooleanOptionalAction,
        help="default: encrypt, except to a node that this run starts on this machine",
    )
    parser.add_argument(
        "--no-verify",
        dest="verify",
        action="store_const",
        const=False,
        help="don't compare the nodes' samples with the trainer's, or with each other",
    )
    parser.add_argument(
        "--max-message-bytes",
        type=byte_count,
        metavar="SIZE",
        help="the largest batch or dataset (default: 4G); launchers have the same flag",
    )
    parser.add_argument(
        "--seeding",
        choices=("auto", "batch", "sample", "worker"),
        help="'worker' gives torch's very draws, on num_workers workers; 'batch' uses the whole "
        "pool; 'sample' also lets workers share a batch (default: auto, which is 'worker' for a "
        "dataset that depends on its worker, and otherwise 'batch')",
    )
    parser.add_argument(
        "--num-workers",
        type=worker_count,
        metavar="N",
        help="replaces every loader's num_workers: the number of streams, or of torch's workers",
    )
    parser.add_argument(
        "--lookahead",
        type=_batch_count,
        metavar="N",
        help="the most batches that a sampler may be drawn ahead of the delivered ones",
    )
    parser.add_argument(
        "--trust-state",
        action="store_const",
        const=True,
        help="the streams' state_dict() is complete, so they may be moved and recovered by it",
    )


def given(arguments: argparse.Namespace, keywords: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in keywords if (value := getattr(arguments, name)) is not None}


def _name(text: str) -> str:
    if not text or "=" in text:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a name; export the variable, and give its name alone"
        )
    return text


def _batch_count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of batches, from 0 up")
    return int(text)
