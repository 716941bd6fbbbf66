"""The examples and the docs. Two run as successive scripts against one launcher."""

import re
import runpy
import sys

import pytest

from tests.nodes import ROOT
from tests.scripts import output_of


@pytest.fixture
def run_here(monkeypatch, capsys):
    """Spares a script the import of torch."""

    def run_script(path, *arguments):
        monkeypatch.setattr(sys, "argv", [str(path), *arguments])
        runpy.run_path(str(path), run_name="__main__")
        return capsys.readouterr().out

    return run_script


def test_remote_gpu(node, tmp_path):
    script = (ROOT / "examples/remote_gpu.py").read_text()
    output = output_of(tmp_path, script, "--workers", node, "--device", "cpu")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < losses[0] / 4
    assert f"Classifier on {node}" in output


def test_split_network(node, run_here):
    output = run_here(ROOT / "examples/split_network.py", "--workers", node)
    rows = [line.split() for line in output.splitlines()[1:]]
    floats = [3 * 96**2, 16 * 48**2, 32 * 24**2, 64 * 12**2, 64 * 6**2]
    for (_, total_ms, link_ms, _, sent, _), count in zip(rows, floats, strict=True):
        assert 0 < int(sent) - 4 * count < 1000
        assert 0 < float(link_ms) < float(total_ms)


def test_unequal_machines(nodes, run_here):
    output = run_here(ROOT / "examples/unequal_machines.py", "--workers", ",".join(nodes))
    gaps = [float(gap) for gap in re.findall(r"gradient by (\S+)", output)]
    assert len(gaps) == 5 and max(gaps) < 1e-6
    assert "took 55 micro-batches" in output


def test_the_docs_and_that_the_loader_does_not_import_compute(node, tmp_path, monkeypatch):
    monkeypatch.setenv("RPCLOADER_WORKERS", node)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/compute.md").read_text(), re.DOTALL)
    script = (
        "import sys\n"
        "from rpcloader import RemoteDataLoader, RemoteDataset, WorkerPool\n"
        "assert 'rpcloader.compute' not in sys.modules\n"
        "for block in sys.argv[1:]:\n"
        "    exec(block, {'__name__': '__main__'})\n"
    )
    assert "compute ms" in output_of(tmp_path, script, *blocks)
