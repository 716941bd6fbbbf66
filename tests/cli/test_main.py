import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import rpcloader
from tests.cli.helpers import COMMAND, ESCAPED, HOSTILE, running, silent_port
from tests.nodes import wait_until


def test_the_console_script_and_the_module_give_the_version():
    for command in (COMMAND, [Path(sys.executable).with_name("rpcloader")]):
        shown = subprocess.check_output([*command, "--version"], text=True)
        assert shown == f"rpcloader {rpcloader.__version__}\n"


@pytest.mark.parametrize(
    ("words", "mention"),
    [([], "rpcloader.launch"), (["status"], "@PATH"), (["check"], "@PATH"), (["key"], "--new")],
)
def test_help(cli, words, mention):
    code, out, _ = cli(*words, "--help")
    assert code == 0 and mention in out


def test_no_command_lists_the_commands(cli):
    code, out, _ = cli()
    assert code == 2 and all(command in out for command in ("status", "check", "key"))


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["stats"], "invalid choice"),
        (["status"], "$RPCLOADER_WORKERS"),
        (["status", ""], "is empty"),
        (["check", "local:4"], "has no address to ask"),
        (["status", "node:port"], "the port must be a number"),
        (["check", "node[9-1]"], "runs backwards"),
        (["status", "--interval=nan"], "not a number of seconds"),
        (["status", "--jsno"], "unrecognized arguments: --jsno"),
        (["key", HOSTILE], f"unrecognized arguments: {ESCAPED}"),
        (["key", "--key-file=."], "is a folder"),
    ],
)
def test_a_mistake_gets_a_message(cli, words, advice):
    code, out, err = cli(*words)
    assert (code, out) == (2, "") and advice in err


@pytest.mark.parametrize("command", ["status", "check"])
def test_looking_makes_no_key(cli, dead, tmp_path, command):
    code, _, err = cli(command, dead, "--key-file", tmp_path / HOSTILE)
    assert code == 2 and "there is no key file" in err and ESCAPED in err
    assert not list(tmp_path.iterdir())


def test_no_command_imports_torch(node):
    script = (
        "import sys; from rpcloader.cli import main;"
        f"codes = [main(['key']), main(['status', {node!r}]), main(['check', {node!r}])];"
        "print(codes, {'torch', 'numpy'} & set(sys.modules))"
    )
    out = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert out.endswith("[0, 0, 0] set()\n")


def test_looking_does_not_keep_an_idle_launcher_alive(cli, start_node):
    launcher = start_node("--idle-exit=1")

    def look():
        cli("status", launcher.address)
        cli("check", launcher.address)
        return launcher.process.poll() is not None

    wait_until(look)
    assert launcher.process.returncode == 0 and "no trainer for 1 s" in launcher.log()


@pytest.mark.parametrize("command", ["status", "check"])
def test_ctrl_c_while_waiting_for_a_node_is_quiet(command):
    with (
        silent_port() as (listener, address),
        running(command, address) as process,
        listener.accept()[0],
    ):
        process.send_signal(signal.SIGINT)
        assert (*process.communicate(), process.returncode) == ("", "", 130)


@pytest.mark.parametrize("flags", [[], ["--watch"]])
def test_a_closed_pipe_is_quiet(dead, flags):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with open(write_end, "wb") as pipe, running("status", dead, *flags, stdout=pipe) as process:
        assert (process.communicate()[1], process.returncode) == ("", 141)


def test_a_terminal_without_unicode_gets_escapes(tmp_path):
    env = {**os.environ, "PYTHONIOENCODING": "ascii"}
    with running("key", "--key-file", tmp_path / "clé", env=env) as process:
        assert "cl\\xe9" in process.communicate()[0]
