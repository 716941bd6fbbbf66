import subprocess

import pytest

from tests.nodes import ROOT

pytestmark = pytest.mark.cluster


def test_every_script_passes_shellcheck(requirements):
    scripts = [*ROOT.glob("launch/*.sbatch"), *ROOT.glob("rpcloader/**/*.sh"), ROOT / ".ci/run"]
    scripts.append(ROOT / "tests/cluster/slurm-sandbox")
    result = subprocess.run(["shellcheck", *scripts], capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stdout + result.stderr
