import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.nodes import ROOT


@pytest.mark.timeout(300)
def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    build = [
        sys.executable,
        "-m",
        "hatchling",
        "build",
        "--target=wheel",
        f"--directory={tmp_path}",
    ]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    assert (tmp_path / "site/rpcloader/py.typed").exists()
    shutil.copytree(ROOT / "examples", tmp_path / "examples")

    def run(*command):
        env = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
        done = subprocess.run(
            [sys.executable, *command], cwd=tmp_path, env=env, capture_output=True
        )
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    assert str(tmp_path) in run("-c", "import rpcloader; print(rpcloader.__file__)")
    assert "Bound by" in run("examples/train_imagefolder.py", "--epochs=1")
    demo = run("examples/demo.py", "--per-class=5", "--epochs=6")
    assert demo.count("x)\n") == 3 and "every batch equals torch's" in demo
