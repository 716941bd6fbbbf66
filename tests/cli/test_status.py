import json
import os
import pty
import signal
import sys
from contextlib import closing

import pytest

import rpcloader
from rpcloader.cli import observer
from rpcloader.cli.observer import Observer
from rpcloader.cli.poll_nodes import NodePoller, NodeState
from rpcloader.net import dialer
from rpcloader.net.addresses import parse_workers
from rpcloader.net.discovery import Announcement
from rpcloader.net.handshake import PYTHON_VERSION
from rpcloader.net.keys import load_key
from tests.cli.helpers import ESCAPED, HOSTILE, row, running, silent_port
from tests.nodes import dialed, parse_address, wait_until


def states(output):
    return {node["address"]: node["state"] for node in json.loads(output)["nodes"]}


def test_table_has_a_row_for_each_node(cli, launchers, nodes):
    code, out, err = cli("status", *nodes)
    assert (code, err) == (0, "")
    assert out.startswith("2 of 2 nodes up")
    torch = launchers[0].status().libraries["torch"]
    for node in nodes:
        assert row(out, node)[1:5] == ["up", rpcloader.__version__, PYTHON_VERSION, torch]
        assert row(out, node)[5].endswith("/2")


def test_json_shows_the_work_of_a_trainer(cli, node):
    before = json.loads(cli("status", "--json", node).out)["nodes"][0]
    with rpcloader.RemoteDataLoader(range(40), batch_size=4, workers=node) as loader:
        assert len(list(loader)) == 10
        report = json.loads(cli("status", "--json", node).out)
    (after,) = report["nodes"]
    assert report["all_up"] and after["workers"] == 2
    assert set(after["versions"]) == {"rpcloader", "python", "torch", "numpy"}
    assert after["samples"] >= before["samples"] + 40
    assert any(f"pid {os.getpid()}" in t["name"] and t["samples"] >= 40 for t in after["trainers"])


def test_one_dead_node_fails_the_exit_code_and_hides_no_other(cli, node, dead):
    code, out, _ = cli("status", dead, node)
    assert code == 1
    assert (row(out, dead)[1], row(out, node)[1]) == ("down", "up")
    assert f"{dead}: connection refused; start a launcher" in out


def test_nodes_with_another_key_share_one_note(cli, nodes, tmp_path):
    other = load_key(tmp_path / "key")
    code, out, _ = cli("status", *nodes, "--key-file", other.path)
    assert code == 1 and row(out, nodes[0])[1:] == ["wrong", "key"]
    assert f"{nodes[0]}, {nodes[1]}: it holds another key" in out and other.fingerprint in out


def test_a_node_with_another_python_is_not_up_but_shows_its_figures(cli, odd_node):
    code, out, _ = cli("status", odd_node.address)
    assert code == 1
    assert row(out, odd_node.address)[1:7] == [
        *("wrong", "python", rpcloader.__version__),
        *("3.99", "loading", "0/2"),
    ]
    assert f"Start the launcher with Python {PYTHON_VERSION}" in out


def test_another_protocol_is_named(cli, node, monkeypatch):
    monkeypatch.setattr(dialer, "PROTOCOL_VERSION", 999)
    code, out, _ = cli("status", "--json", node)
    assert (code, states(out)) == (1, {node: "wrong protocol"})


def test_another_torch_is_a_note_and_no_failure(cli, node, monkeypatch):
    monkeypatch.setattr(observer, "_own_version", {"torch": "1.0.0"}.get)
    code, out, _ = cli("status", node)
    assert code == 0 and "(here 1.0.0)" in out


def test_a_trainers_name_is_plain_text(cli, nodes, monkeypatch):
    monkeypatch.setattr(sys, "argv", [HOSTILE])
    with dialed(nodes[0], "trainer"), dialed(nodes[1], "trainer"):
        out = cli("status", *nodes).out
    (line,) = [line for line in out.splitlines() if line.startswith(ESCAPED)]
    assert line.split()[-3:] == ["2", "0", "0"]
    assert out.replace("\n", "").isprintable()


def test_json_is_plain_text_and_loses_nothing(cli, odd_node):
    out = cli("status", "--json", odd_node.address).out
    assert out.replace("\n", "").isprintable()
    assert json.loads(out)["nodes"][0]["hostname"] == HOSTILE


def test_every_form_of_workers_names_each_node_once(cli, launchers, nodes, tmp_path):
    (tmp_path / "hosts").write_text(f"# mine\r\n{nodes[0]} slots=4\r\n")
    Announcement(tmp_path / "pool", parse_address(nodes[1]))
    forms = [f"@{tmp_path}/pool", f"127.0.0.[1-1]:{launchers[0].port},tcp://{nodes[1]}", "local"]
    code, out, err = cli("status", f"@{tmp_path}/hosts", "--json", *forms)
    assert code == 0 and [node["address"] for node in json.loads(out)["nodes"]] == nodes
    assert "'local'" in err


def test_workers_default_to_the_variable(cli, nodes, monkeypatch):
    monkeypatch.setenv("RPCLOADER_WORKERS", " ".join(nodes))
    assert states(cli("status", "--json").out) == dict.fromkeys(nodes, "up")


@pytest.mark.parametrize("command", ["status", "check"])
def test_a_folder_with_no_nodes_is_not_all_up(cli, tmp_path, command):
    empty, missing = cli(command, f"@{tmp_path}"), cli(command, f"@{tmp_path}/{HOSTILE}")
    assert empty.code == 1 and "no launcher is announced" in empty.out
    assert missing.code == 1 and f"{ESCAPED} doesn't exist" in missing.out


def test_nodes_are_asked_in_parallel():
    with (
        silent_port() as (first, one),
        silent_port() as (second, two),
        running("status", "--json", one, two) as process,
    ):
        held = [listener.accept()[0] for listener in (first, second)]
        for connection in held:
            with connection:
                connection.sendall(b"HTTP/1.1 400 Bad Request\r\n")
        out, _ = process.communicate()
    # Asked in turn, the first would have timed out before the second was called.
    notes = [node["note"] for node in json.loads(out)["nodes"]]
    assert all("another program has this port" in note for note in notes), notes


def test_a_silent_node_does_not_hold_up_live_updates(node):
    with silent_port() as (listener, silent), closing(Observer(load_key())) as observer:
        survey = NodePoller(observer, parse_workers([silent, node]))

        def seen(*expected):
            return tuple(report.state for report in survey.take(0.1).nodes) == expected

        assert wait_until(lambda: seen(NodeState.WAITING, NodeState.UP))
        listener.accept()[0].close()
        assert wait_until(lambda: seen(NodeState.DOWN, NodeState.UP))
        assert survey.take(0.1).nodes[0].state is NodeState.DOWN


def test_watch_follows_a_folder_until_ctrl_c(node, tmp_path):
    with running("status", "--watch", "--interval=0.1", "--json", f"@{tmp_path}") as process:
        assert states(process.stdout.readline()) == {}
        announcement = Announcement(tmp_path, parse_address(node))
        wait_until(lambda: states(process.stdout.readline()) == {node: "up"})
        announcement.withdraw()
        wait_until(lambda: states(process.stdout.readline()) == {})
        process.send_signal(signal.SIGINT)
        assert (process.communicate()[1], process.returncode) == ("", 130)


def test_watch_redraws_a_terminal_and_fits_it(nodes):
    ours, theirs = pty.openpty()
    env = {**os.environ, "LINES": "7", "COLUMNS": "200"}
    with (
        open(ours, "rb", 0) as terminal,
        open(theirs, "wb") as screen,
        running("status", "--interval=0.1", *nodes, stdout=screen, env=env),
    ):
        shown = b""
        while shown.count(b"\x1b[H\x1b[J") < 2:
            shown += terminal.read(4096)
    frame = shown.split(b"\x1b[H\x1b[J")[1].decode().splitlines()
    assert len(frame) == 6 and frame[4].startswith(nodes[0]) and "more line" in frame[5]
