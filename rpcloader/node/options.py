"""The launcher's command line."""

import argparse
import math
import re
from pathlib import Path

from rpcloader.wire.addresses import DEFAULT_PORT

_UNITS = {"": 0, "k": 10, "m": 20, "g": 30, "t": 40}


def _byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])i?)?b?", text.strip().lower())
    size = int(float(match[1]) * (1 << _UNITS[match[2] or ""])) if match else 0
    if size < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size; give bytes, or say 512M or 8G")
    return size


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return seconds


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m rpcloader.launch",
        description="Run a data node, which loads batches for trainers that hold the same key. "
        "SIGTERM lets it hand back its work and exit; SIGINT stops it at once.",
    )
    add = parser.add_argument
    add(
        "--host",
        default="127.0.0.1",
        help="address to listen on; 0.0.0.0 serves other machines (default: %(default)s)",
    )
    add("--port", type=_port, default=DEFAULT_PORT, help="0 picks one (default: %(default)s)")
    add(
        "--workers",
        type=_count,
        help="batches to work on at once (default: the CPUs that affinity and the cgroup allow)",
    )
    add("--data-port", type=_port, default=0, help="port for tensor bytes (default: a free one)")
    add(
        "--key-file",
        help="default: $RPCLOADER_KEY_FILE, else rpcloader/key in your config folder",
    )
    add(
        "--announce",
        type=Path,
        metavar="DIR",
        help='publish this node\'s address in DIR, for trainers with workers="@DIR"',
    )
    add(
        "--advertise",
        metavar="HOST",
        help="the name or address to announce (default: --host, or this machine's name)",
    )
    add(
        "--idle-exit",
        type=_seconds,
        metavar="SECONDS",
        help="exit after this long with no trainer connected (default: never)",
    )
    add(
        "--max-buffer-bytes",
        type=_byte_count,
        metavar="SIZE",
        help="memory for finished batches, such as 8G (default: a quarter of the memory limit)",
    )
    add(
        "--max-message-bytes",
        type=_byte_count,
        default=4 << 30,
        metavar="SIZE",
        help="the largest batch or upload (default: 4G)",
    )
    add(
        "--metrics-port",
        type=_port,
        help="serve Prometheus metrics on this port; needs the 'metrics' extra (default: off)",
    )
    add(
        "--log-level",
        type=str.upper,
        choices=("DEBUG", "INFO", "WARNING", "ERROR"),
        default="INFO",
        help="for logs on stderr (default: %(default)s)",
    )
    # For a trainer that starts its own local node.
    add("--owner", type=int, help=argparse.SUPPRESS)
    add("--ready-fd", type=int, help=argparse.SUPPRESS)
    return parser.parse_args(argv)
