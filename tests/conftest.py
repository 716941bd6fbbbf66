import contextlib
import gc
import multiprocessing
import os
import signal
import sys

import psutil
import pytest
from hypothesis import HealthCheck, settings

import rpcloader  # Its names import torch, which the process that starts the runners is spared.
from rpcloader.node.shared.posix import collapse_into_huge_pages
from tests import leaks
from tests.nodes import PRELOADING, ROOT, Launcher, end_warm_starts, local_nodes

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, and so would every process that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The tests compare with torch's forked workers, which are no longer the default in Python 3.14.
multiprocessing.set_start_method("fork", force=True)
# Nodes keep their compiled kernels under this folder, which is the user's home by default.
os.environ["XDG_CACHE_HOME"] = str(ROOT / ".pytest_cache" / "home")


def pytest_configure():
    """Compiles the kernels first, so that each node has them at once."""
    from rpcloader.fast import machine_code

    machine_code.compile_now()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make objects that stay, and each run of the garbage collector would visit them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        collapse_into_huge_pages()  # For the tests that fork torch's own workers.


@pytest.fixture(scope="session", autouse=True)
def key_file(tmp_path_factory):
    """Keeps tests away from the user's own key and nodes."""
    with pytest.MonkeyPatch.context() as patch:
        path = tmp_path_factory.mktemp("key") / "key"
        patch.setenv("RPCLOADER_KEY_FILE", str(path))
        for name in ("RPCLOADER_WORKERS", "RPCLOADER_CONNECT_TIMEOUT", "RANK", "WORLD_SIZE"):
            patch.delenv(name, raising=False)
        yield path


@pytest.fixture(scope="module", autouse=True)
def other_test_files_hidden(request):
    """To a loader, all the tests are its user's code, which it would read and send to each node.

    So a test file must not import from another. The tests' scripts still send the whole package.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rpcloader.usercode.capture.user_modules._WHOLE_PACKAGE_MODULES", 50)
        for name in sys.modules.keys() - {request.module.__name__}:
            if name.startswith("tests.") and ".test_" in name:
                patch.delitem(sys.modules, name)
        yield


@pytest.fixture(scope="session")
def launchers(key_file):
    """Nodes "a" and "b", of two workers each, shared by all tests that do them no harm.

    One is fresh, so that the two differ in their objects' addresses as two machines do.
    """
    env = PRELOADING | {"ALSO_PRELOAD": "torchdata.stateful_dataloader"}
    with Launcher(name="a", env=env, fresh=True) as a, Launcher(name="b", env=env) as b:
        yield [a.warm(), b.warm()]


@pytest.fixture(scope="session")
def nodes(launchers):
    return [launcher.address for launcher in launchers]


@pytest.fixture(scope="session")
def node(nodes):
    return nodes[0]


@pytest.fixture(scope="session")
def heavy_launcher(key_file):
    """Has torchvision imported, and with it what torch imports on a first backward pass.

    Each build would else take seconds over those. The other nodes go without, to fork sooner.
    """
    with Launcher(name="a", env={"ALSO_PRELOAD": "torchvision"}) as launcher:
        yield launcher.warm()


@pytest.fixture(scope="session")
def heavy_node(heavy_launcher):
    return heavy_launcher.address


@pytest.fixture(scope="module")
def pool(nodes):
    with rpcloader.WorkerPool(nodes, min_nodes=2) as pool:
        pool.submit(int).result()  # Connected now, so that no test is blamed for its thread.
        yield pool


@pytest.fixture
def start_node():
    """Starts launchers that are the test's own."""
    with contextlib.ExitStack() as started:
        yield lambda *flags, **options: started.enter_context(Launcher(*flags, **options))


@pytest.fixture(autouse=True)
def no_pool_left_behind():
    """Fails a test whose pools, once unreferenced, leave their I/O thread or a local node."""
    earlier = set(psutil.pids())
    with leaks.no_new(lambda: leaks.pools_threads() | local_nodes(but=earlier)):
        yield
        end_warm_starts()


@pytest.fixture(scope="session")
def cuda_set_up():
    """CUDA keeps descriptors from its first use on, for which no test is to blame."""
    import torch  # Here, as the process that starts the runners has no need of it.

    if torch.cuda.is_available():
        torch.cuda.synchronize()


@pytest.fixture(scope="module", autouse=True)
def nothing_left_behind(cuda_set_up):
    """For a whole file, as the pool that its tests share starts threads when it needs them."""
    with leaks.no_new(lambda: leaks.threads() | leaks.descriptors(), leaks.childrens_streams):
        yield
    gc.collect()
    gc.freeze()  # As after the collection, for what the tests have imported since.
