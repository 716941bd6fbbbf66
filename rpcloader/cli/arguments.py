"""The command line: its help, and which function each command runs."""

import argparse
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import msgspec

from rpcloader.cli import check, ssh, status
from rpcloader.cli.keyword_flags import add_keyword_flags, given
from rpcloader.cli.needs import Needs
from rpcloader.cli.targets import parse_targets
from rpcloader.elastic.folder import PoolOrder
from rpcloader.elastic.orders import slurm_order, ssh_order
from rpcloader.elastic.pace import pace_from_environment
from rpcloader.errors import RpcLoaderError
from rpcloader.net.addresses import MAX_NODES, parse_logins, parse_workers
from rpcloader.net.keys import key_path, load_key, replace_key
from rpcloader.net.pool_options import PoolOptions
from rpcloader.node.arguments import count_up_to
from rpcloader.run.command import execute
from rpcloader.run.options import LOADER_KEYWORDS, POOL_KEYWORDS
from rpcloader.run.startup import Options
from rpcloader.system.text import number_in, plain
from rpcloader.version import __version__

_DEFAULT_INTERVAL_S = 2.0
_MIN_INTERVAL_S, _MAX_INTERVAL_S = 0.1, 86400
# The value of each of these flags is itself a list of flags.
_TAKE_FLAGS = ("--slurm", "--launcher-flags")
# The flags that describe a pool's nodes, and the kinds of pool that each is for.
_POOL_FLAGS = {
    "sync": ("ssh",),
    "python": ("slurm", "ssh"),
    "launcher_flags": ("slurm", "ssh"),
    "interface": ("slurm",),
    "wrap": ("slurm",),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(plain(message))


def _interval(text: str) -> float:
    seconds = number_in(text)
    if not _MIN_INTERVAL_S <= seconds <= _MAX_INTERVAL_S:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a number of seconds from {_MIN_INTERVAL_S} to {_MAX_INTERVAL_S}"
        )
    return seconds


def _node_count(text: str) -> int:
    return count_up_to(MAX_NODES, text)


def _launcher_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.]{0,63}", text, re.ASCII):
        raise argparse.ArgumentTypeError(f"{text!r} is no name; use letters, digits, _ and .")
    return text


def _add_key_file(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--key-file",
        metavar="PATH",
        help="default: $RPCLOADER_KEY_FILE, else rpcloader/key in your config folder",
    )


def _add_node_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--sync",
        action="append",
        metavar="PATH",
        help="a file or folder to copy to each ssh host, where it has the same path; repeatable",
    )
    parser.add_argument(
        "--python", metavar="PATH", help="an existing Python on the nodes, to run the launchers"
    )
    parser.add_argument(
        "--launcher-flags", metavar="FLAGS", help="for each launcher, such as '--workers 8'"
    )


def _add_ssh_command(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "For launchers that end with one run, see: rpcloader run --ssh"
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    for name, text in {
        "start": "start a launcher that stays on each host, and print the addresses",
        "status": "show what runs on each host, and what rpcloader keeps there",
        "stop": "stop the launchers that `start` has started",
        "clean": "show and remove all that rpcloader keeps on each host",
    }.items():
        action = actions.add_parser(name, help=text, description=f"{text.capitalize()}.")
        action.add_argument(
            "hosts", nargs="+", metavar="HOSTS", help="host, user@host:port, box[1-4] or @FILE"
        )
        if name in ("start", "stop"):
            action.add_argument(
                "--name",
                type=_launcher_name,
                default="default",
                help="tells several launchers on one host apart (default: %(default)s)",
            )
        if name == "start":
            _add_node_flags(action)
            _add_key_file(action)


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
    add_keyword_flags(run_parser)
    source = run_parser.add_mutually_exclusive_group()
    source.add_argument(
        "--ssh",
        action="append",
        metavar="HOSTS",
        help="make nodes of these hosts, such as 'box1,me@box2', with this Python's packages; "
        "--workers serve beside them",
    )
    source.add_argument(
        "--slurm",
        metavar="FLAGS",
        help="get nodes from SLURM as they are needed, each with these sbatch flags, such as "
        "'-p cpu -c 16 --mem 32G -t 1:00:00'; --workers serve beside them",
    )
    run_parser.add_argument(
        "--max-nodes", type=_node_count, metavar="N", help="the most nodes to get with --slurm"
    )
    run_parser.add_argument(
        "--interface",
        metavar="NAME",
        help="with --slurm, the nodes' network interface that batches take, such as ib0",
    )
    run_parser.add_argument(
        "--wrap",
        metavar="COMMAND",
        help="with --slurm, run each launcher inside this, such as 'apptainer exec image.sif'",
    )
    _add_node_flags(run_parser)
    run_parser.add_argument("words", nargs=argparse.REMAINDER, metavar="-- COMMAND")

    _add_ssh_command(commands.add_parser("ssh", help="start, show, stop or clean up ssh hosts"))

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

    check_parser.add_argument(
        "--path",
        action="append",
        default=[],
        help="a file or folder that each node must be able to read; repeatable",
    )
    check_parser.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module that each node must have, in this machine's version; repeatable",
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
        _add_key_file(command)
    return parser


def _with_values_joined(argv: list[str]) -> list[str]:
    """Joins `--slurm --partition=cpu` into one word, or argparse would read two flags of ours."""
    own = argv.index("--") if "--" in argv else len(argv) if argv[:1] == ["ssh"] else 0
    joined: list[str] = []
    for word in argv[:own]:
        # --max-nodes there means that the value has been forgotten.
        if joined and joined[-1] in _TAKE_FLAGS and not word.startswith("--max-nodes"):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined + argv[own:]


def _pool_order(parser: _Parser, arguments: argparse.Namespace) -> PoolOrder | None:
    """Checks the order here, or a mistake would be raised inside the command's `import torch`."""
    kind = "ssh" if arguments.ssh else None if arguments.slurm is None else "slurm"
    for name, kinds in _POOL_FLAGS.items():
        if getattr(arguments, name) is not None and kind not in kinds:
            parser.error(f"--{name.replace('_', '-')} goes with --{' or --'.join(kinds)}")
    if kind is None:
        return None
    with _as_mistakes():
        if kind == "ssh":
            return _ssh_order(arguments, arguments.ssh)
        order = slurm_order(
            arguments.slurm,
            arguments.max_nodes,
            arguments.launcher_flags or (),
            arguments.interface,
            arguments.wrap or (),
            arguments.python,
        )
        if shutil.which("sbatch") is None:
            raise ValueError("--slurm needs sbatch, which is not on the PATH of this machine")
        return order


def _pool_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """Checks the pool's numbers here, for the same reason as its order."""
    keywords = given(arguments, POOL_KEYWORDS)
    numbers: dict[str, Any] = {n: v for n, v in keywords.items() if isinstance(v, int | float)}
    with _as_mistakes():
        options = PoolOptions(key_path(), **numbers)
        own_nodes = arguments.max_nodes or len(parse_logins(arguments.ssh) if arguments.ssh else ())
        options.check_min_nodes(parse_workers(arguments.workers), own_nodes)
    return keywords


def _ssh_order(arguments: argparse.Namespace, hosts: list[str]) -> PoolOrder:
    return ssh_order(hosts, arguments.sync or (), arguments.python, arguments.launcher_flags or ())


@contextmanager
def _as_mistakes() -> Iterator[None]:
    """Turns the errors of a pool's checks, which Python's classes use too, into usage errors."""
    try:
        pace_from_environment()
        yield
    except (ValueError, ImportError) as error:
        raise RpcLoaderError(str(error)) from error


def _ssh(arguments: argparse.Namespace, hosts: list[str]) -> bool:
    with _as_mistakes():
        if arguments.action == "start":
            return ssh.start(_ssh_order(arguments, hosts), arguments.name, arguments.key_file)
        name = [arguments.name] if arguments.action == "stop" else []
        return ssh.call(parse_logins(hosts), arguments.action, *name)


def _show_key(key_file: str | None, replace: bool, path_only: bool) -> None:
    existed = os.path.exists(key_path(key_file))
    key = replace_key(key_file) if replace else load_key(key_file)
    if not path_only:
        print(f"path         {plain(key.path)}\nfingerprint  {key.fingerprint}", flush=True)
    elif sys.stdout and not sys.stdout.isatty():
        sys.stdout.buffer.write(os.fsencode(key.path) + b"\n")  # A script needs the exact bytes.
    else:
        print(plain(key.path))
    if replace or not existed:
        restart = ", and restart the launchers" if existed else ""
        print(
            f"This key is new. Copy it to the machines that don't share this file{restart}.",
            file=sys.stderr,
        )


def _run(parser: _Parser, arguments: argparse.Namespace) -> NoReturn:
    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not words:
        parser.error("run needs a command, as in: rpcloader run -- python train.py")
    if (arguments.slurm is None) != (arguments.max_nodes is None):
        parser.error(
            "--slurm and --max-nodes go together, with sbatch's flags in quotes, as in: "
            "--slurm '-p cpu -c 16' --max-nodes 8"
        )
    order = _pool_order(parser, arguments)
    options = Options(
        bool(arguments.all_loaders),
        _pool_keywords(arguments),
        given(arguments, LOADER_KEYWORDS),
        msgspec.to_builtins(order),
        os.getpid(),
    )
    execute(words, arguments.workers, options)


def run_command(argv: list[str] | None) -> int:
    parser = _build_parser()
    # argparse takes only one run of positionals, so nodes named after a flag are left over.
    arguments, left_over = parser.parse_known_args(
        _with_values_joined(sys.argv[1:] if argv is None else argv)
    )
    takes_workers = arguments.command in ("status", "check", "ssh")
    if unknown := [word for word in left_over if word.startswith("-") or not takes_workers]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if arguments.command is None:
        parser.print_help()
        return 2
    if arguments.command == "run":
        _run(parser, arguments)
    if arguments.command == "ssh":
        return 0 if _ssh(arguments, [*arguments.hosts, *left_over]) else 1
    if arguments.command == "key":
        _show_key(arguments.key_file, replace=arguments.new, path_only=arguments.path)
        return 0

    workers = parse_targets([*arguments.workers, *left_over])
    own_key = load_key(arguments.key_file, create=False)
    if arguments.command == "check":
        return 0 if check.run(workers, own_key, Needs(arguments.path, arguments.modules)) else 1
    if arguments.watch or arguments.interval:
        status.watch(workers, own_key, arguments.json, arguments.interval or _DEFAULT_INTERVAL_S)
    return 0 if status.show(workers, own_key, arguments.json) else 1
