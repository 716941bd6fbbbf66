"""The flags of `rpcloader run` follow from the options, and messages advise only those."""

import argparse
import ast
import inspect
import re

import pytest

from rpcloader import RemoteDataLoader, WorkerPool
from rpcloader.cli import arguments, keyword_flags
from rpcloader.run.options import KEYWORDS, LOADER_KEYWORDS, POOL_KEYWORDS, Keyword, advising_flags
from tests.nodes import ROOT

# The flags of sbatch and scancel that messages name.
OF_OTHER_PROGRAMS = {"--comment", "--deadline", "--mem", "--name"}


def flags_of(parser):
    for action in parser._actions:
        yield from action.option_strings
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from flags_of(command)


def run_parser():
    return arguments._build_parser()._subparsers._group_actions[0].choices["run"]


def messages():
    """Each text of several words in the source, apart from docstrings."""
    for path in (ROOT / "rpcloader").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        skipped = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.JoinedStr):
                skipped.update(node.values)
                yield "".join(map(text_of, node.values))
            elif isinstance(node, ast.Constant) and node not in skipped:
                yield str(node.value)


def text_of(part):
    return part.value if isinstance(part, ast.Constant) else "X"


def test_each_flag_that_a_message_advises_exists():
    of_run, flag = set(flags_of(run_parser())), re.compile(r"(?<![\w-])--[a-z][a-z-]+\b")
    of_launcher = set(flag.findall((ROOT / "rpcloader/node/arguments.py").read_text()))
    known = {*flags_of(arguments._build_parser()), *of_launcher, *OF_OTHER_PROGRAMS}
    advised = set()
    for message in messages():
        if message.count(" ") < 3:
            continue
        literal, reworded = set(flag.findall(message)), advising_flags(message)
        assert literal <= known, message
        assert not re.search(r"WorkerPool\(\w+=", reworded), message
        advised |= set(flag.findall(reworded)) - literal
    assert {"--ship", "--setup", "--no-verify", "--lookahead", "--per-node"} <= advised <= of_run


def test_each_option_has_a_flag():
    assert POOL_KEYWORDS.keys() == inspect.signature(WorkerPool).parameters.keys() - {"workers"}
    assert LOADER_KEYWORDS.keys() <= inspect.signature(RemoteDataLoader).parameters.keys()
    assert KEYWORDS.keys() <= vars(run_parser().parse_args([])).keys()


def test_a_new_option_gets_its_flag(monkeypatch):
    monkeypatch.setitem(KEYWORDS, "new_tricks", Keyword(bool, True))
    parsed = run_parser().parse_args(["--no-new-tricks", "--max-buffer-bytes", "1k"])
    assert keyword_flags.given(parsed, KEYWORDS) == {"new_tricks": False, "max_buffer_bytes": 1024}


@pytest.mark.parametrize(
    ("message", "reworded"),
    [
        ('pass WorkerPool(per_node=["LC_*"]).', "pass --per-node 'LC_*'."),
        ("name it in WorkerPool(ship=[...]).", "name it in --ship."),
        ('Pass seeding="sample", or trust_state=True', "Pass --seeding sample, or --trust-state"),
        ("Raise lookahead to about 64", "Raise --lookahead to about 64"),
        ("in the pool's `setup` or `env`.", "in --setup or --env."),
        ("it has num_workers=0, or verify it", "it has num_workers=0, or verify it"),
    ],
)
def test_advice_is_reworded_and_nothing_else(message, reworded):
    assert advising_flags(message) == reworded
