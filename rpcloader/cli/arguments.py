"""The command line: its help, and which function each command runs."""

import argparse
import math
import os
import sys
from typing import NoReturn

from rpcloader.cli import check, key, status
from rpcloader.cli.targets import parse_targets
from rpcloader.elastic.providers.sbatch_flags import parse_sbatch_flags
from rpcloader.net.addresses import MAX_NODES
from rpcloader.net.keys import load_key
from rpcloader.run.command import execute
from rpcloader.run.startup import Options
from rpcloader.system.text import plain
from rpcloader.version import __version__

_DEFAULT_INTERVAL_S = 2.0
_MIN_INTERVAL_S, _MAX_INTERVAL_S = 0.1, 86400


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(plain(message))


def _interval(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not _MIN_INTERVAL_S <= seconds <= _MAX_INTERVAL_S:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a number of seconds from {_MIN_INTERVAL_S} to {_MAX_INTERVAL_S}"
        )
    return seconds


def _variable_name(text: str) -> str:
    if not text or "=" in text:
        raise argparse.ArgumentTypeError(
            f"{text!r} is no variable's name. Export the variable, and give its name alone"
        )
    return text


def _sbatch_flags(text: str) -> list[str]:
    try:
        return list(parse_sbatch_flags(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= MAX_NODES:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {MAX_NODES}")
    return int(text)


def _build_parser() -> _Parser:
    parser = _Parser(
        prog="rpcloader",
        description="Run a program with its loaders on data nodes, or look at those nodes.",
        epilog="To start a data node, see: python -m rpcloader.launch --help",
    )
    parser.add_argument("--version", action="version", version=f"rpcloader {__version__}")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")

    run_parser = commands.add_parser(
        "run",
        help="run a program with its DataLoaders served by the nodes",
        description="Run COMMAND, unchanged, and serve the torch DataLoaders of every Python "
        "process that it starts from the nodes.",
        epilog="Example: rpcloader run --workers 'node[01-08]' -- python train.py",
    )
    run_parser.add_argument(
        "--workers", help="the nodes (default: $RPCLOADER_WORKERS, else one on this machine)"
    )
    run_parser.add_argument(
        "--all-loaders", action="store_true", help="also serve loaders with num_workers=0"
    )
    run_parser.add_argument(
        "--env",
        action="append",
        default=[],
        type=_variable_name,
        metavar="NAME",
        help="an environment variable to send as well, or a pattern such as 'AWS_*'; repeatable",
    )
    run_parser.add_argument(
        "--seeding",
        choices=("auto", "batch", "sample", "worker"),
        help="'worker' gives torch's very draws, on num_workers workers; 'batch' uses the whole "
        "pool; 'sample' also lets workers share a batch (default: auto, which is 'worker' for a "
        "dataset that depends on its worker, and otherwise 'batch')",
    )
    run_parser.add_argument(
        "--num-workers",
        type=_count,
        metavar="N",
        help="replaces every loader's num_workers: the number of streams, or of torch's workers",
    )
    run_parser.add_argument(
        "--slurm",
        type=_sbatch_flags,
        metavar="FLAGS",
        help="get nodes from SLURM as they are needed, each with these sbatch flags, such as "
        "'-p cpu -c 16 --mem 32G -t 1:00:00'; --workers serve beside them",
    )
    run_parser.add_argument(
        "--max-nodes", type=_count, metavar="N", help="the most nodes to get with --slurm"
    )
    run_parser.add_argument("words", nargs=argparse.REMAINDER, metavar="-- COMMAND")

    status_parser = commands.add_parser(
        "status",
        help="show what each node is doing",
        description="Show each node's versions, workers, load, memory, trainers and rates.",
        epilog="Exits with 0 if a trainer here could use every node, 1 if not, and 2 for a "
        "mistake in the command or the key file.",
    )
    status_parser.add_argument("--watch", action="store_true", help="keep it live until Ctrl-C")
    status_parser.add_argument(
        "--interval",
        type=_interval,
        metavar="SECONDS",
        help=f"time between updates; implies --watch (default: {_DEFAULT_INTERVAL_S:g})",
    )
    status_parser.add_argument(
        "--json", action="store_true", help="print JSON; with --watch, one line per update"
    )

    check_parser = commands.add_parser(
        "check",
        help="test the way to each node, and say what to fix",
        description="Test each node's name, connection, key, versions, data port, round trip "
        "and bandwidth, and say what to fix. Run it where the trainer will run.",
        epilog="Exits with 0 if no step failed (warnings aside), 1 if one did, and 2 for a "
        "mistake in the command or the key file.",
    )

    key_parser = commands.add_parser(
        "key",
        help="show the key's path and fingerprint, or replace it",
        description="Show the key's path and fingerprint, making the key if there is none. "
        "Trainers and nodes need the same key file. The fingerprint is safe to share.",
    )
    key_parser.add_argument(
        "--new", action="store_true", help="replace the key; launchers need a restart to use it"
    )
    key_parser.add_argument("--path", action="store_true", help="print only the path, for scripts")

    for command in (status_parser, check_parser):
        command.add_argument(
            "workers",
            nargs="*",
            metavar="WORKERS",
            help="host, host:port, [::1]:port, node[01-04,07]:port, or @PATH of a host file or "
            "an --announce folder (default: $RPCLOADER_WORKERS)",
        )
    for command in (status_parser, check_parser, key_parser):
        command.add_argument(
            "--key-file",
            metavar="PATH",
            help="default: $RPCLOADER_KEY_FILE, else rpcloader/key in your config folder",
        )
    return parser


def _with_slurm_joined(argv: list[str]) -> list[str]:
    """argparse would take the value in `--slurm --partition=cpu` for a flag of ours."""
    own = argv[: argv.index("--")] if "--" in argv else []
    if own[:1] != ["run"] or "--slurm" not in own[:-1]:
        return argv
    at = argv.index("--slurm")
    if argv[at + 1].startswith("--max-nodes"):  # The value has been forgotten.
        return argv
    return [*argv[:at], f"--slurm={argv[at + 1]}", *argv[at + 2 :]]


def _run(parser: _Parser, arguments: argparse.Namespace) -> NoReturn:
    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not words:
        parser.error("run needs a command, as in: rpcloader run -- python train.py")
    if (arguments.slurm is None) != (arguments.max_nodes is None):
        parser.error(
            "--slurm and --max-nodes go together, with sbatch's flags in quotes, as in: "
            "--slurm '-p cpu -c 16' --max-nodes 8"
        )
    options = Options(
        arguments.all_loaders,
        arguments.env,
        arguments.seeding,
        arguments.num_workers,
        arguments.slurm,
        arguments.max_nodes,
        os.getpid(),
    )
    execute(words, arguments.workers, options)


def run_command(argv: list[str] | None) -> int:
    parser = _build_parser()
    # argparse takes only one run of positionals, so nodes named after a flag are left over.
    arguments, left_over = parser.parse_known_args(
        _with_slurm_joined(sys.argv[1:] if argv is None else argv)
    )
    takes_workers = arguments.command in ("status", "check")
    if unknown := [word for word in left_over if word.startswith("-") or not takes_workers]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if arguments.command is None:
        parser.print_help()
        return 2
    if arguments.command == "run":
        _run(parser, arguments)
    if arguments.command == "key":
        key.show(arguments.key_file, replace=arguments.new, path_only=arguments.path)
        return 0

    workers = parse_targets([*arguments.workers, *left_over])
    own_key = load_key(arguments.key_file, create=False)
    if arguments.command == "check":
        return 0 if check.run(workers, own_key) else 1
    if arguments.watch or arguments.interval:
        status.watch(workers, own_key, arguments.json, arguments.interval or _DEFAULT_INTERVAL_S)
    return 0 if status.show(workers, own_key, arguments.json) else 1
