import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from http.client import HTTPConnection

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import rpcloader
from rpcloader.node.supervisor.prometheus import MAX_CLIENTS
from tests.nodes import ROOT, Launcher, dialed, end_warm_starts, wait_until


def metrics_port(launcher):
    return int(re.search(r", key \w+, metrics port (\d+)\)$", launcher.ready_line)[1])


def fetch(launcher):
    with contextlib.closing(HTTPConnection("127.0.0.1", metrics_port(launcher))) as connection:
        connection.request("GET", "/metrics")
        return connection.getresponse().read().decode()


def scrape(launcher):
    families = text_string_to_metric_families(fetch(launcher))
    return {sample.name: sample for family in families for sample in family.samples}


def listening(pid):
    found = psutil.Process(pid).net_connections("tcp")
    return {tuple(entry.laddr) for entry in found if entry.status == psutil.CONN_LISTEN}


@pytest.fixture(scope="module")
def metered(key_file):
    with Launcher("--metrics-port=0", "--max-buffer-bytes=64M") as launcher:
        yield launcher


def test_counters_follow_the_work(metered):
    with rpcloader.RemoteDataLoader(range(40), batch_size=4, workers=metered.address) as loader:
        assert len(list(loader)) == 10
        wait_until(lambda: scrape(metered)["rpcloader_samples_total"].value >= 40)
        found = scrape(metered)
    assert found["rpcloader_batches_total"].value >= 10
    assert found["rpcloader_sent_bytes_total"].value > 0
    assert found["rpcloader_trainers"].value == 1
    assert found["rpcloader_workers"].value == 2
    assert found["rpcloader_max_buffer_bytes"].value == 64 << 20
    assert set(found["rpcloader_info"].labels) == {"version", "python", "torch", "numpy"}
    end_warm_starts()
    wait_until(lambda: scrape(metered)["rpcloader_trainers"].value == 0)


def test_the_docs_list_every_metric(metered):
    docs = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("commands", "cache"))
    documented = re.findall(r"`(rpcloader_\w+)`", docs)
    assert set(documented) == set(scrape(metered))


def test_no_trainers_name_is_published(metered, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["secret-project.py"])
    with dialed(metered.address, "trainer"):
        wait_until(lambda: scrape(metered)["rpcloader_trainers"].value == 1)
        assert "secret-project" not in fetch(metered)


def test_the_port_is_logged_bound_to_the_host_and_not_inherited(metered):
    port = metrics_port(metered)
    wait_until(lambda: f"http://127.0.0.1:{port}/metrics" in metered.log())
    assert ("127.0.0.1", port) in listening(metered.pid)
    assert listening(psutil.Process(metered.pid).children()[0].pid) == set()


def test_off_by_default(launchers):
    launcher = launchers[0]
    assert {port for _, port in listening(launcher.pid)} == {launcher.port, launcher.data_port}


def test_silent_and_garbled_clients_neither_pile_up_nor_block_a_scrape(metered):
    address = ("127.0.0.1", metrics_port(metered))
    with contextlib.ExitStack() as stack:
        clients = [
            stack.enter_context(socket.create_connection(address)) for _ in range(3 * MAX_CLIENTS)
        ]
        clients[-1].sendall(b"\xff\x00 nonsense\r\n\r\n")
        clients[-2].sendall(b"GET http://[ HTTP/1.0\r\n\r\n")
        assert scrape(metered)["rpcloader_workers"].value == 2
        for client in clients[:MAX_CLIENTS]:
            assert client.recv(1, socket.MSG_DONTWAIT) == b""
    assert "Traceback" not in metered.log()


def test_term_still_stops_a_launcher_that_has_a_client(start_node):
    launcher = start_node("--metrics-port=0")
    with socket.create_connection(("127.0.0.1", metrics_port(launcher))):
        assert scrape(launcher)["rpcloader_draining"].value == 0
        launcher.signal(signal.SIGTERM)
        assert launcher.process.wait(30) == 0


def test_a_missing_extra_says_what_to_install(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.modules['prometheus_client'] = None"
    )
    done = subprocess.run(
        [sys.executable, "-m", "rpcloader.launch", "--port=0", "--metrics-port=0"],
        env={**os.environ, "PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (1, "")
    assert "pip install 'rpcloader[metrics]'" in done.stderr and "Traceback" not in done.stderr
