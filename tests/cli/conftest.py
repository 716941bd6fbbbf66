from typing import NamedTuple

import pytest

from rpcloader.cli import main
from rpcloader.net.keys import load_key
from tests.cli.helpers import ODD_NODE, refusing_port
from tests.nodes import Launcher


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Runs the command in this process."""

    def run(*words):
        try:
            code = main(list(map(str, words)))
        except SystemExit as stop:
            code = stop.code
        return Outcome(code, *capsys.readouterr())

    return run


@pytest.fixture
def dead():
    with refusing_port() as port:
        yield f"127.0.0.1:{port}"


@pytest.fixture(scope="session")
def odd_node(key_file, tmp_path_factory):
    """A real launcher that reports another Python, and a host name full of terminal codes."""
    folder = tmp_path_factory.mktemp("odd")
    (folder / "sitecustomize.py").write_text(ODD_NODE)
    with Launcher(env={"PYTHONPATH": str(folder)}, fresh=True) as launcher:
        yield launcher


@pytest.fixture(autouse=True)
def existing_key(key_file):
    """The commands under test don't make one."""
    load_key()
