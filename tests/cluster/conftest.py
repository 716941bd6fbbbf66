import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.cluster.sandbox import TIME_SCALE, Sandbox
from tests.cluster.slurm import Slurm
from tests.cluster.training import Training
from tests.nodes import ROOT

_SCRIPT = Path(__file__).with_name("slurm-sandbox")
_SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_PACKAGES = {
    "slurmctld": "slurmctld",
    "slurmd": "slurmd",
    "sbatch": "slurm-client",
    "munged": "munge",
    "nft": "nftables",
    "ip": "iproute2",
    "ps": "procps",
    "sshd": "openssh-server",
    "ssh": "openssh-client",
    "rsync": "rsync",
    "dnsmasq": "dnsmasq-base",
    "shellcheck": "shellcheck",
    # For the ssh hosts, which can't download one.
    f"python3.{sys.version_info.minor}": f"python3.{sys.version_info.minor}",
}


@pytest.fixture(scope="session")
def requirements():
    """Ends the run rather than skipping, which would pass for success."""
    problems = []
    if os.geteuid() != 0:
        problems.append("run them as root, since they create namespaces")
    missing = [p for tool, p in _PACKAGES.items() if not shutil.which(tool, path=_SYSTEM_PATH)]
    if missing:
        problems.append(f"first run: apt-get install --no-install-recommends {' '.join(missing)}")
    if problems:
        pytest.exit(f"the cluster tests can't run here: {'; '.join(problems)}", returncode=1)


@pytest.fixture(scope="session")
def sandbox_root(requirements):
    # Not pytest's own folder: munged needs a short path that all users can search.
    with tempfile.TemporaryDirectory(prefix="rpcloader-slurm-", dir="/tmp") as root:
        up = subprocess.run(
            [_SCRIPT, "up", root],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=90,
        )
        if up.returncode:
            logs = "".join(log.read_text()[-1000:] for log in Path(root).glob("*/*.log"))
            pytest.exit(f"{logs}\nthe SLURM sandbox did not start: {up.stderr}", returncode=1)
        yield Path(root)
        subprocess.run([_SCRIPT, "down", root], check=True, timeout=60)


@pytest.fixture
def sandbox(sandbox_root, tmp_path):
    """As for a user who has activated an environment, with an empty home that all hosts share."""
    env = {"HOME": str(tmp_path), "PATH": f"{Path(sys.executable).parent}:{_SYSTEM_PATH}"}
    env |= {"PYTHONPATH": str(ROOT), "RPCLOADER_POOL_TIME_SCALE": str(TIME_SCALE)}
    sandbox = Sandbox(sandbox_root, tmp_path, env)
    yield sandbox
    sandbox.close()
    for log in sorted(tmp_path.glob("*.out")):
        print(f"--- {log.name}\n{log.read_text()}")  # pytest shows it if the test has failed.


@pytest.fixture
def slurm(sandbox):
    slurm = Slurm(sandbox)
    yield slurm
    slurm.close()


@pytest.fixture
def training(tmp_path, node):
    training = Training(tmp_path / "training", node)
    yield training
    print(*(event for event in training.events() if event["kind"] != "batch"), sep="\n")
