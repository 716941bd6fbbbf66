"""What the user's code prints and logs on a node, and where it is when it hangs or fails."""

import ctypes
import linecache
import logging
import re
import sys

import pytest

from rpcloader import RemoteDataLoader, RemoteDataset, WorkerPool
from rpcloader.system.rate_limit import BURST_LINES
from rpcloader.trainer.client import deployment
from tests.toys import Made, Numbers, await_file, indices_of


def load(hook, workers, length=1):
    return list(RemoteDataLoader(Numbers(length, hook=hook), workers=workers))


def test_prints_come_on_the_same_stream_once_and_as_text(node, capsys):
    def talk(index):
        print("sample", index, "\x1b[2J\tdone")
        print("no end", end="", file=sys.stderr)

    load(talk, node)
    assert capsys.readouterr() == (f"[{node}] sample 0 \\x1b[2J\tdone\n", f"[{node}] no end\n")


def test_constructors_and_calls_print_too(node, capsys):
    with WorkerPool(node) as pool:
        RemoteDataset(pool, lambda: print("building") or Numbers())
        pool.submit(print, "called").result()
    assert capsys.readouterr().out == f"[{node}] building\n[{node}] called\n"


def test_records_go_through_the_trainers_logging_at_its_levels(node, caplog, capsys):
    def log(index):
        logger = logging.getLogger("users.data")
        logger.handlers = [logging.StreamHandler()]
        logger.debug("hidden")
        logger.info("100%% of %d", index, extra={"shard": 7, "key": "\x1b", "big": 1 << 70})
        try:
            raise KeyError(index)
        except KeyError:
            logger.exception("failed")

    caplog.set_level(logging.INFO, "users")
    load(log, node)
    told, failed = (record for record in caplog.records if record.name == "users.data")
    assert (told.levelname, told.getMessage()) == ("INFO", f"[{node}] 100% of 0")
    assert (told.pathname, told.funcName, told.node) == (__file__, "log", node)
    assert (told.shard, told.key, told.big) == (7, r"\x1b", str(1 << 70))
    assert failed.getMessage().endswith("KeyError: 0")
    assert capsys.readouterr() == ("", "")


def test_a_flood_is_cut_and_counted(node, capsys):
    def flood(_):
        for number in range(50_000):
            print(number)

    with WorkerPool(node, verify=False) as pool:
        assert indices_of(load(flood, pool, 2)) == [0, 1]
    out, err = capsys.readouterr()
    counts = re.findall(r"([\d,]+) lines from the nodes were dropped, to keep to 100 a second", err)
    assert BURST_LINES <= out.count("\n") < 10_000
    assert out.count("\n") + sum(int(count.replace(",", "")) for count in counts) == 100_000


def test_without_forwarding_it_stays_in_the_launchers_log(launchers, capsys):
    with WorkerPool(launchers[0].address, forward_output=False) as pool:
        load(lambda _: print("kept on the node", file=sys.stderr), pool)
    assert capsys.readouterr() == ("", "") and "kept on the node" in launchers[0].log()


@pytest.fixture
def cell():
    """Code that exists only in this process's memory, as a notebook's does."""

    def run(source):
        linecache.cache["<cell 7>"] = len(source), None, source.splitlines(True), "<cell 7>"
        names = {"__name__": "__main__"}
        exec(compile(source, "<cell 7>", "exec"), names)
        return names["make"]

    yield run
    del linecache.cache["<cell 7>"]


def test_a_traceback_has_the_notebooks_file_and_lines_and_none_of_ours(node, cell):
    make = cell("def make(index):\n    return {}['key']\n")
    with pytest.raises(KeyError) as raised:
        list(RemoteDataLoader(Made(1, make), workers=node))
    text = str(raised.value.__cause__)
    assert "  File \"<cell 7>\", line 2, in make\n    return {}['key']\n" in text
    assert text.count("return self.make(index)") == 1 and "responder.py" not in text


def test_a_timeout_shows_the_stack_of_a_worker_that_holds_the_gil(node):
    def hold_the_gil(_):
        while True:
            ctypes.pythonapi.sleep(600)

    with (
        WorkerPool(node, verify=False) as pool,
        pytest.raises(RuntimeError, match=r"is here:(?s:.*)in hold_the_gil\n +ctypes.pythonapi"),
    ):
        list(RemoteDataLoader(Numbers(1, hook=hold_the_gil), workers=pool, timeout=1))


class ReleaseOnRecord(logging.Handler):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def emit(self, record):
        if "in await_file" in record.getMessage():
            self.path.touch()


@pytest.mark.parametrize("stuck_in", ["building", "loading"])
def test_a_long_wait_is_logged_with_the_stack(node, stuck_in, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(deployment, "_LONG_WAIT_S", 0.2)
    monkeypatch.setattr(deployment.logger, "handlers", [ReleaseOnRecord(tmp_path / "go")])
    with WorkerPool(node, verify=False) as pool:
        if stuck_in == "building":
            RemoteDataset(pool, lambda: await_file(tmp_path / "go") or Numbers())
        else:
            load(lambda _: await_file(tmp_path / "go"), pool)
    awaited = {"building": "the nodes while building the dataset", "loading": "batch 0"}[stuck_in]
    stack = r"in await_file\n +(time.sleep|while not)"  # Either line of its loop.
    assert re.search(rf"waited \d+ s for {awaited}.*{stack}", caplog.text, re.DOTALL)


def test_a_logger_that_only_the_node_has_enabled_still_prints(node, capsys):
    def log(_):
        logger = logging.getLogger("only.here")
        logger.handlers = [logging.StreamHandler()]
        logger.setLevel(logging.INFO)
        logger.info("seen")

    load(log, node)
    assert capsys.readouterr().err == f"[{node}] seen\n"
