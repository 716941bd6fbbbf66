"""The launcher's command line."""

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from rpcloader.net.addresses import DEFAULT_PORT, MAX_WORKERS, checked_address
from rpcloader.net.pool_options import PoolOptions
from rpcloader.system.text import number_in
from rpcloader.version import __version__

_UNITS = {"": 0, "k": 10, "m": 20, "g": 30, "t": 40}
_MAX_BYTES = 1 << 60


def byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])i?)?b?", text.strip().lower())
    size = float(match[1]) * (1 << _UNITS[match[2] or ""]) if match else 0
    if not 1 <= size <= _MAX_BYTES:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size; give bytes, or say 512M or 8G")
    return int(size)


def _byte_count_or_zero(text: str) -> int:
    return 0 if text.strip() == "0" else byte_count(text)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def count_up_to(most: int, text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= most:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {most}")
    return int(text)


def worker_count(text: str) -> int:
    return count_up_to(MAX_WORKERS, text)


def _seconds(text: str) -> float:
    seconds = number_in(text)
    if not seconds > 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return seconds


def _folder(text: str) -> Path:
    if not text:  # The likely cause is a shell variable that is not set.
        raise argparse.ArgumentTypeError("the folder's name is empty")
    return Path(os.path.expanduser(text))


def _announce_folder(text: str) -> Path:
    # With an @ here, the node and the trainer would use different folders.
    if text.startswith("@"):
        raise argparse.ArgumentTypeError(
            f"the @ belongs only in the trainer's workers; give {text[1:]!r} here"
        )
    return _folder(text)


def _advertised_host(text: str) -> str:
    try:
        host = checked_address(text, DEFAULT_PORT).host
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a host name or an IP address; give one with no port"
        ) from None
    if host in ("0.0.0.0", "::"):
        raise argparse.ArgumentTypeError(
            f"{text} would send a trainer to its own machine; it belongs after --host"
        )
    return host


def _interface(text: str) -> str:
    if not re.fullmatch(r"[^\s/]+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not an interface's name, such as ib0")
    return text


class _RaisingParser(argparse.ArgumentParser):
    """Checks flags that are meant for a launcher, and raises ValueError in place of exiting."""

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"bad launcher flags: {message}")

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        self.error("with --help or --version no launcher would run")


def check_flags_for_pool(flags: Sequence[str]) -> None:
    """Raises ValueError for bad flags now, so that no job fails on them after its long wait."""
    if parse_arguments(list(flags), _RaisingParser).key_file:
        raise ValueError("leave --key-file out of the launcher flags: they get the pool's own key")


def parse_arguments(
    argv: list[str] | None, kind: type[argparse.ArgumentParser] = argparse.ArgumentParser
) -> argparse.Namespace:
    parser = kind(
        prog="python -m rpcloader.launch",
        description="Run a data node, which loads batches for trainers that hold the same key. "
        "SIGTERM lets it hand back its work and exit; SIGINT stops it at once.",
    )
    add = parser.add_argument
    add("--version", action="version", version=f"rpcloader {__version__}")
    add(
        "--host",
        default="127.0.0.1",
        help="address to listen on; 0.0.0.0 serves other machines (default: %(default)s)",
    )
    add(
        "--interface",
        type=_interface,
        metavar="NAME",
        help="listen on the IPv4 address of this network interface instead of --host, and "
        "announce that; a name such as ib0, or a pattern such as 'ib*'",
    )
    add("--port", type=_port, default=DEFAULT_PORT, help="0 picks one (default: %(default)s)")
    add(
        "--workers",
        type=worker_count,
        help="batches to work on at once (default: one for each CPU that affinity and the cgroup "
        "allow, and more while they mostly wait for storage)",
    )
    add("--data-port", type=_port, default=0, help="port for tensor bytes (default: a free one)")
    add(
        "--key-file",
        help="default: $RPCLOADER_KEY_FILE, else rpcloader/key in your config folder",
    )
    add(
        "--announce",
        type=_announce_folder,
        metavar="DIR",
        help='publish this node\'s address in DIR, for trainers with workers="@DIR"',
    )
    add(
        "--advertise",
        type=_advertised_host,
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
        type=byte_count,
        metavar="SIZE",
        help="memory for finished batches, such as 8G (default: a quarter of the memory limit)",
    )
    add(
        "--max-message-bytes",
        type=byte_count,
        default=PoolOptions.max_message_bytes,
        metavar="SIZE",
        help=f"the largest batch or upload (default: {PoolOptions.max_message_bytes / 2**30:g}G)",
    )
    add(
        "--cache-bytes",
        type=_byte_count_or_zero,
        metavar="SIZE",
        help="memory for decoded images and the results of cached functions; 0 keeps none there "
        "(default: half of the memory limit, as far as that is free)",
    )
    add(
        "--cache-dir",
        type=_folder,
        metavar="DIR",
        help="also keep those results in DIR, on this node's own disk, where they outlive the "
        "launcher; a $NAME in it is this node's environment variable (default: off)",
    )
    add(
        "--metrics-port",
        type=_port,
        help="serve Prometheus metrics on this port of --host, to anyone; 0 picks one; needs the "
        "'metrics' extra (default: off)",
    )
    add(
        "--log-level",
        type=str.upper,
        choices=("DEBUG", "INFO", "WARNING", "ERROR"),
        default="INFO",
        help="for logs on stderr (default: %(default)s)",
    )
    # These two flags are for a process that starts its own launcher.
    add("--owner", type=int, help=argparse.SUPPRESS)
    add("--ready-fd", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args(argv)
    if arguments.advertise and not arguments.announce:
        parser.error("--advertise sets the address that --announce publishes; add --announce DIR")
    ports = [port for port in (arguments.port, arguments.data_port, arguments.metrics_port) if port]
    if len(set(ports)) < len(ports):
        parser.error("--port, --data-port and --metrics-port must differ")
    return arguments
