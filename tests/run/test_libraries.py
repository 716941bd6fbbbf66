"""Programs that know nothing of rpcloader, through `rpcloader run`."""

import ast
import collections
import os
import re
import signal
import sys
from pathlib import Path

import pytest

from tests.run.helpers import RUN, finished, said
from tests.run.nnunet_dataset import write_nnunet_dataset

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


def run_in(folder, command, **variables):
    folder.mkdir()
    own = {"WITNESS_FOLDER": folder, "YOLO_CONFIG_DIR": folder, "YOLO_OFFLINE": "true"}
    own |= {"HF_HUB_OFFLINE": 1, "GLOO_SOCKET_IFNAME": "lo", **variables}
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


@pytest.fixture
def run_and_lose_a_node(node, start_node, tmp_path):
    """Runs a command on two nodes, of which one is killed after the first batch."""

    def run(command, **variables):
        doomed = start_node(name="doomed")
        served = [*RUN, "--workers", f"{node},{doomed.address}", "--", *command]
        result, batches = run_in(tmp_path / "ours", served, WITNESS_KILLS=doomed.pid, **variables)
        assert doomed.process.wait(10) == -signal.SIGKILL
        places = {*(tmp_path / "ours/made on").read_text().split()} - {"fork"}
        assert "a" in places <= {"a", "doomed"} and "stayed on this" not in result.stderr
        return result, batches

    return run


@pytest.mark.parametrize("program", ["hydra", "torchcodec"])
def test_a_lost_node_changes_nothing(run_and_lose_a_node, tmp_path, program):
    command = [sys.executable, PROGRAMS / f"with_{program}.py"]
    _, batches = run_and_lose_a_node(command)
    assert batches and batches == run_in(tmp_path / "torch", command)[1]


def test_stateful_loaders_keep_their_order_and_resume_at_two_ranks(run_and_lose_a_node, tmp_path):
    def runs_in(text):
        runs = collections.defaultdict(list)
        for line in text.splitlines():
            (scenario, is_resumed), indices, draws = ast.literal_eval(line.replace("] [", "], ["))
            runs[scenario, is_resumed].append((indices, draws))
        return runs

    command = [*TORCHRUN, "--nproc-per-node=2", PROGRAMS / "with_stateful_loaders.py"]
    _, ours = run_and_lose_a_node(command)
    _, theirs = run_in(tmp_path / "torch", command, ONLY_UNBROKEN=1)
    for rank in ("rank 0", "rank 1"):
        runs, expected = runs_in(ours[rank]), runs_in(theirs[rank])
        assert len(runs) == 2 * 4 and len(expected) == 4
        for scenario in range(4):
            unbroken, resumed = runs[scenario, 0], runs[scenario, 1]
            assert 0 < len(resumed) < len(unbroken) and resumed == unbroken[-len(resumed) :]
            order = [indices for indices, _ in expected[scenario, 0]]
            assert [indices for indices, _ in unbroken] == order


def test_lightning_resumes_a_stateful_loader_exactly(run_and_lose_a_node):
    _, batches = run_and_lose_a_node([sys.executable, PROGRAMS / "with_stateful_lightning.py"])
    runs = [run.splitlines() for run in batches["rank 0"].split("-1\n")[:-1]]
    assert len(runs) == 2 * 4
    for unbroken, *resumed in (runs[:4], runs[4:]):
        assert len(unbroken) == 12 and resumed == [unbroken[6:], unbroken[8:], unbroken[8:]]


@pytest.mark.filterwarnings("ignore:.*Received empty chunks")
def test_nnunet_trains_from_the_nodes(run_and_lose_a_node, tmp_path):
    folders = {f"nnUNet_{name}": tmp_path / name for name in ("raw", "preprocessed", "results")}
    write_nnunet_dataset(folders["nnUNet_preprocessed"])
    train = [Path(sys.executable).with_name("nnUNetv2_train"), 1, "2d", "all", "-device", "cpu"]
    result, batches = run_and_lose_a_node(
        [*train, "-tr", "ShortTrainer"],
        **folders,
        nnUNet_extTrainer=PROGRAMS / "nnunet",
        nnUNet_n_proc_DA=2,
        nnUNet_wandb_enabled=0,
        PYTHONPATH=PROGRAMS,
    )
    sums = batches["rank 0"].splitlines()
    assert len(sums) == len(set(sums)) == 2 * 6 and "Training done" in result.stdout
    assert "serving NonDetMultiThreadedAugmenter" in result.stderr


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
