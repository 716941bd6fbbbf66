import re
import socket

from rpcloader.cli import check, observer
from rpcloader.net import dialer, handshake
from rpcloader.net.keys import load_key
from tests.cli.helpers import ESCAPED, HOSTILE, refusing_port
from tests.scripts import write_files

STEPS = ["name lookup", "connection", "key", "versions", "data port", "round trip", "bandwidth"]


def verdicts(output):
    return {step: mark for mark, step in re.findall(r"^  (\S+) +(.+?)  ", output, re.MULTILINE)}


def unwrapped(output):
    return " ".join(output.split())


def change_welcome(monkeypatch, **fields):
    read_welcome = handshake.read_welcome

    def read_changed(frame):
        welcome = read_welcome(frame)
        for name, value in fields.items():
            setattr(welcome, name, value)
        return welcome

    monkeypatch.setattr(handshake, "read_welcome", read_changed)


def test_a_good_node_passes_every_step(cli, node, monkeypatch):
    monkeypatch.setattr(check, "_SLOW_ROUND_TRIP_S", float("inf"))
    monkeypatch.setattr(check, "_SLOW_BYTES_PER_S", 0)
    code, out, err = cli("check", node)
    assert (code, err) == (0, "")
    assert list(verdicts(out).items()) == [(step, "ok") for step in STEPS]
    assert load_key().fingerprint in out and re.search(r"bandwidth +[\d.]+ [kMG]B/s", out)
    assert out.endswith("1 of 1 node passed\n")


def test_an_unknown_name_fails_the_lookup(cli, monkeypatch):
    def know_nothing(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", know_nothing)
    code, out, _ = cli("check", "nod01")
    assert (code, verdicts(out)) == (1, {"name lookup": "FAIL"})
    assert "check the spelling" in out


def test_a_dead_node_fails_the_connection_and_the_next_is_still_checked(cli, dead, node):
    code, out, _ = cli("check", dead, node)
    first, second, summary = out.split("\n\n")
    assert (code, verdicts(first)) == (1, {"name lookup": "ok", "connection": "FAIL"})
    assert "start a launcher there" in first
    assert list(verdicts(second)) == STEPS and summary.startswith("1 of 2 nodes passed")


def test_another_key_fails_after_the_connection(cli, node, tmp_path):
    code, out, _ = cli("check", node, "--key-file", load_key(tmp_path / "key").path)
    assert (code, verdicts(out)) == (1, {"name lookup": "ok", "connection": "ok", "key": "FAIL"})
    assert "Copy that file to the node" in unwrapped(out)


def test_another_python_fails_the_versions(cli, odd_node):
    code, out, _ = cli("check", odd_node.address)
    assert (code, verdicts(out)["versions"]) == (1, "FAIL") and "Python 3.99" in out


def test_another_protocol_fails_the_versions(cli, node, monkeypatch):
    monkeypatch.setattr(dialer, "PROTOCOL_VERSION", 999)
    code, out, _ = cli("check", node)
    assert (code, verdicts(out)["key"], verdicts(out)["versions"]) == (1, "ok", "FAIL")


def test_a_node_that_is_loading_torch_gets_a_warning(cli, odd_node, monkeypatch):
    monkeypatch.setattr(observer, "PYTHON_VERSION", "3.99")
    code, out, _ = cli("check", odd_node.address)
    assert (code, verdicts(out)["versions"]) == (0, "warn") and "loading torch" in out


def test_another_release_is_a_warning_in_plain_text(cli, node, monkeypatch):
    change_welcome(monkeypatch, version=HOSTILE)
    code, out, _ = cli("check", node)
    assert (code, verdicts(out)["versions"]) == (0, "warn") and ESCAPED in out


def test_a_closed_data_port_is_a_warning_and_the_other_route_is_measured(cli, node, monkeypatch):
    monkeypatch.setattr(check, "_MAX_DOWNLOAD_BYTES", 16 << 20)  # Still over the chunks' window.
    with refusing_port() as port:
        change_welcome(monkeypatch, data_port=port)
        code, out, _ = cli("check", node)
    assert (code, verdicts(out)["data port"]) == (0, "warn") and "--data-port" in out
    assert re.search(r"bandwidth +[\d.]+ [kMG]B/s, encrypted", out)


def test_a_slow_link_gets_advice(cli, node, monkeypatch):
    monkeypatch.setattr(check, "_time_download", lambda visit, size: 0.1 + size / 10e6)
    code, out, _ = cli("check", node)
    assert (code, verdicts(out)["round trip"], verdicts(out)["bandwidth"]) == (0, "warn", "warn")
    assert "100.00 ms" in out and "--advertise" in out and out.endswith("1 with warnings\n")


def test_a_node_that_hangs_up_while_measured_fails_that_step(cli, node, monkeypatch):
    monkeypatch.setattr(check, "_FIRST_DOWNLOAD_BYTES", 1 << 40)  # More than a node will send.
    code, out, _ = cli("check", node)
    assert (code, verdicts(out)["bandwidth"]) == (1, "FAIL") and "launcher's log" in out


def test_paths_and_modules_are_compared_with_this_machines(cli, start_node, tmp_path, monkeypatch):
    for side, version in (("here", 1), ("there", 2)):
        about = f"Metadata-Version: 2.1\nName: codec\nVersion: {version}\n"
        files = {"codec.py": "", "codec.dist-info/top_level.txt": "codec"}
        write_files(tmp_path / side / "site-packages", files | {"codec.dist-info/METADATA": about})
    monkeypatch.syspath_prepend(tmp_path / "here/site-packages")
    node = start_node(env={"PYTHONPATH": str(tmp_path / "there/site-packages")}, fresh=True)
    paths = ["--path", tmp_path, "--path", tmp_path / "missing"]
    modules = ["--import", "numpy", "--import", "codec", "--import", "missing"]
    code, out, _ = cli("check", node.address, *paths, *modules)
    found = re.findall(r"(\w+) +(?:path|import)  ", out)
    assert (code, found) == (1, ["ok", "FAIL", "ok", "warn", "FAIL"])
    assert "codec: codec 2, but here codec 1" in out and "No such file" in unwrapped(out)
