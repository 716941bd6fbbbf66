import gc
import os
import threading

import psutil
import pytest
from hypothesis import HealthCheck, settings

from rpcloader import WorkerPool
from tests.nodes import Launcher, is_running, wait_until

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def key_file(tmp_path_factory):
    """Keeps tests away from the user's own key and nodes."""
    with pytest.MonkeyPatch.context() as patch:
        path = tmp_path_factory.mktemp("key") / "key"
        patch.setenv("RPCLOADER_KEY_FILE", str(path))
        for name in ("RPCLOADER_WORKERS", "RPCLOADER_CONNECT_TIMEOUT", "RANK", "WORLD_SIZE"):
            patch.delenv(name, raising=False)
        yield path


@pytest.fixture(scope="session")
def launchers(key_file):
    """Nodes "a" and "b", of two workers each, shared by all tests that do them no harm."""
    started = [Launcher(name=name) for name in "ab"]
    yield [launcher.warm() for launcher in started]
    for launcher in started:
        launcher.stop()


@pytest.fixture(scope="session")
def nodes(launchers):
    return [launcher.address for launcher in launchers]


@pytest.fixture(scope="session")
def node(nodes):
    return nodes[0]


@pytest.fixture(scope="module")
def pool(nodes):
    with WorkerPool(nodes, min_nodes=2) as pool:
        pool.submit(int).result()  # Connected now, so that no test is blamed for its thread.
        yield pool


@pytest.fixture
def start_node():
    """Starts launchers that are the test's own. Each costs an import of torch."""
    started = []

    def start(*flags, **options):
        started.append(Launcher(*flags, **options))
        return started[-1]

    yield start
    for launcher in started:
        launcher.stop()


def _leftovers():
    threads = [t for t in threading.enumerate() if t.name in ("rpcloader-io", "rpcloader-dial")]
    local_nodes = []
    for child in psutil.Process().children():
        try:
            if is_running(child) and f"--owner={os.getpid()}" in child.cmdline():
                local_nodes.append(child)
        except psutil.NoSuchProcess:
            continue
    return threads + local_nodes


@pytest.fixture(autouse=True)
def nothing_left_behind():
    """Fails a test whose pools, once unreferenced, leave a thread or a local node."""
    before = set(_leftovers())
    yield
    if set(_leftovers()) - before:
        wait_until(lambda: gc.collect() is not None and not set(_leftovers()) - before, 10)
