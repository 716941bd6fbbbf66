"""What earlier releases stored still opens, and their random draws still come out the same."""

import importlib
import pickle
import sys
from pathlib import Path

import pytest
import torch

from tests.stored.loaders import LOADERS, epochs, seed
from tests.stored.write_samples import read_through
from tests.toys import assert_same

pytestmark = pytest.mark.filterwarnings(
    "error::rpcloader.RpcLoaderWarning",
    "ignore:an iterable dataset with num_workers=0",
    "ignore:iterating the dataset changed",
)

HERE = Path(__file__).parent


def stored_in(file):
    return [
        pytest.param(name, sample, id=f"{path.parent.name}, {name}")
        for path in sorted(HERE.glob(f"samples/*/{file}"))
        for name, sample in torch.load(path, weights_only=True).items()
    ]


@pytest.fixture
def shapes(monkeypatch):
    monkeypatch.syspath_prepend(HERE)
    yield importlib.import_module("shapes")
    del sys.modules["shapes"]
    sys.modules.pop("drawing_shapes", None)


@pytest.mark.parametrize(("name", "run"), stored_in("runs.pt"))
def test_a_seed_gives_the_same_draws(pool, shapes, name, run):
    seed(7)
    assert_same(epochs(LOADERS[name](shapes, pool), 3), run["batches"])


@pytest.mark.parametrize("when", ["between epochs", "in the second epoch"])
@pytest.mark.parametrize(("name", "run"), stored_in("runs.pt"))
def test_a_checkpoint_resumes(pool, shapes, name, run, when):
    seed(7)
    loader = LOADERS[name](shapes, pool)
    loader.load_state_dict(run[when])
    delivered = len(run["batches"]) // 3 + (3 if when == "in the second epoch" else 0)
    assert_same(epochs(loader, 2), run["batches"][delivered:])


@pytest.mark.parametrize(("name", "sample"), stored_in("objects.pt"))
def test_a_pickled_object_opens(nodes, key_file, shapes, tmp_path, monkeypatch, name, sample):
    pytest.importorskip(
        "numpy._core", reason="this NumPy can't read the arrays that NumPy 2 pickled"
    )
    (tmp_path / "key").symlink_to(key_file)
    (tmp_path / "nodes").write_text("\n".join(nodes))
    monkeypatch.chdir(tmp_path)
    shapes.SETTINGS["scale"], shapes.adjust = 3, shapes.make_offset(0.5)
    assert_same(read_through(pickle.loads(sample["pickle"].numpy().tobytes())), sample["gives"])


def test_a_pickled_profile_opens():
    profile = pickle.loads((HERE / "samples/objects-v2/profile.pickle").read_bytes())
    assert profile.samples == 8 and "collating" in repr(profile)
