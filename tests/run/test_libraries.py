"""Programs that know nothing of rpcloader, through `rpcloader run`."""

import ast
import os
import re
import sys
from pathlib import Path

import pytest

from tests.run.helpers import RUN, finished, said

pytestmark = [pytest.mark.libraries, pytest.mark.timeout(400)]

PROGRAMS = Path(__file__).with_name("programs")
TORCHRUN = [Path(sys.executable).with_name("torchrun"), "--standalone", "--local-addr=127.0.0.1"]
ACCELERATE = [Path(sys.executable).with_name("accelerate"), "launch", "--cpu", "--num_processes=1"]
# Ultralytics calls home, so it gets a network of its own that leads nowhere.
OFFLINE = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "sh",
]


def run_in(folder, command):
    folder.mkdir()
    own = {"WITNESS_FOLDER": folder, "YOLO_CONFIG_DIR": folder, "YOLO_OFFLINE": "true"}
    own |= {"HF_HUB_OFFLINE": 1, "GLOO_SOCKET_IFNAME": "lo"}
    result = finished(command, folder, env=os.environ | {k: str(v) for k, v in own.items()})
    assert result.returncode == 0, result.stderr
    return result, {path.name: path.read_text() for path in folder.glob("rank *")}


@pytest.mark.parametrize(
    ("program", "starter", "ranks"),
    [
        ("monai", [sys.executable], 1),
        ("pyg", [sys.executable], 1),
        ("torchio", [sys.executable], 1),
        ("timm", [sys.executable], 1),
        ("transformers", ACCELERATE, 1),
        ("lightning", [sys.executable], 2),
        ("torchrun", [*TORCHRUN, "--nproc-per-node=2"], 2),
    ],
    ids=["monai", "pyg", "torchio", "timm", "transformers", "lightning", "torchrun"],
)
def test_the_nodes_make_what_torch_would(nodes, tmp_path, program, starter, ranks):
    command = [*starter, PROGRAMS / f"with_{program}.py"]
    result, batches = run_in(
        tmp_path / "ours", [*RUN, "--workers", ",".join(nodes), "--", *command]
    )
    assert len(batches) == ranks and batches == run_in(tmp_path / "torch", command)[1]
    # A fork of the trainer makes a few samples, to check the nodes.
    places = {*(tmp_path / "ours/made on").read_text().split()} - {"fork"}
    assert places and places <= {"a", "b"}
    lines = said(result)
    assert len(lines) == len(set(lines)) and "RpcLoaderWarning" not in result.stderr, result.stderr
    assert any("samples at" in line for line in lines) and "no loader" not in result.stderr


def test_ultralytics_trains_and_closes_its_mosaic(tmp_path):
    # On a CPU it asks for no workers.
    command = [*RUN, "--workers=local:2", "--all-loaders", sys.executable]
    result, batches = run_in(
        tmp_path / "ours", [*OFFLINE, *command, PROGRAMS / "with_ultralytics.py"]
    )
    steps = list(map(ast.literal_eval, batches["rank 0"].splitlines()))
    assert [epoch for epoch, _ in steps] == [0, 0, 1, 1]
    assert steps[0][1] > 4 and steps[2][1] == steps[3][1] == 4
    [samples] = re.findall(r"InfiniteDataLoader\(YOLODataset of 8\): (\d+) samples", result.stderr)
    # Two epochs, each with a validation, and the last validation.
    assert int(samples) == 5 * 8 and "stayed on this machine" not in result.stderr
    assert result.stderr.count("RpcLoaderWarning") <= 1, result.stderr
