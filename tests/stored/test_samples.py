"""What earlier releases stored still opens, and goes on with the same batches."""

import importlib
import pickle
import re
import sys
from pathlib import Path

import pytest
import torch

from rpcloader import SlurmPool, stored_names
from rpcloader.compute.on_trainer.stats import Cost, ModuleStats
from tests.stored.loaders import EARLIER_LOADERS, LOADERS, epochs, seed
from tests.stored.write_samples import objects_of, read_through
from tests.toys import assert_same, through_a_file

pytestmark = pytest.mark.filterwarnings(
    "error::rpcloader.RpcLoaderWarning",
    "ignore:an iterable dataset with num_workers=0",
    "ignore:iterating the dataset changed",
)

HERE = Path(__file__).parent
DRAWING_CONSTRUCTOR = "handle whose constructor draws"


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


@pytest.mark.parametrize(
    ("name", "run"), [each for each in stored_in("runs.pt") if "stream" in each.values[0]]
)
def test_a_seed_gives_a_stream_the_same_draws(pool, shapes, name, run):
    seed(7)
    assert_same(epochs(LOADERS[name](shapes, pool), 3), run["batches"])


@pytest.mark.parametrize("when", ["between epochs", "in the second epoch"])
@pytest.mark.parametrize(("name", "run"), stored_in("runs.pt"))
def test_a_checkpoint_resumes(pool, shapes, name, run, when):
    seed(0 if name == DRAWING_CONSTRUCTOR else 7)  # The upgrade step for such a dataset.
    loader = (LOADERS | EARLIER_LOADERS)[name](shapes, pool)
    seed(7)
    loader.load_state_dict(run[when])
    delivered = len(run["batches"]) // 3 + (3 if when == "in the second epoch" else 0)
    batches = epochs(loader, 1)
    loader.load_state_dict(through_a_file(loader.state_dict()))  # Now in the present format.
    assert_same(batches + epochs(loader, 1), run["batches"][delivered:])


def test_a_checkpoint_is_refused_if_its_dataset_would_be_built_with_other_draws(pool, shapes):
    run = torch.load(HERE / "samples/0f676bb/runs.pt", weights_only=True)[DRAWING_CONSTRUCTOR]
    seed(7)
    loader = EARLIER_LOADERS[DRAWING_CONSTRUCTOR](shapes, pool)
    loader.load_state_dict(run["between epochs"])
    with pytest.raises(ValueError, match=r"constructor draws.*Seed torch, NumPy and random with 0"):
        iter(loader)


@pytest.mark.parametrize(("name", "sample"), stored_in("objects.pt"))
def test_a_pickled_object_opens(
    nodes, key_file, shapes, tmp_path, monkeypatch, request, name, sample
):
    pytest.importorskip(
        "numpy._core", reason="this NumPy can't read the arrays that NumPy 2 pickled"
    )
    (tmp_path / "key").symlink_to(key_file)
    (tmp_path / "nodes").write_text("\n".join(nodes))
    monkeypatch.chdir(tmp_path)
    shapes.SETTINGS["scale"], shapes.adjust = 3, shapes.make_offset(0.5)
    has_code = "handle" in name and "iterable" not in name
    if has_code and sys.version_info[:2] != (3, 11):  # The samples hold Python 3.11's bytecode.
        if sys.version_info < (3, 13) or "a05e4bf" in request.node.name:
            pytest.skip("nothing in this sample shows that it is another Python's")
        with pytest.raises(RuntimeError, match="pickled by another minor version of Python"):
            read_through(pickle.loads(sample["pickle"].numpy().tobytes()))
        return
    batches, expected = (
        read_through(pickle.loads(sample["pickle"].numpy().tobytes())),
        sample["gives"],
    )
    if name.startswith("handle"):  # A new loader reads it, whose draws may have changed since.
        batches, expected = ([batch[:-1] for batch in each] for each in (batches, expected))
    assert_same(batches, expected)


def test_every_name_in_the_table_has_that_home():
    for name in (*stored_names._HOME_OF, *stored_names._RENAMED):
        assert callable(stored_names.find(name))


def test_new_pickles_name_no_module_that_could_move(pool, shapes):
    made = objects_of(shapes, pool)
    made["elastic pool"] = SlurmPool("-p cpu", max_nodes=2)
    made["a module's stats"] = ModuleStats((Cost("forward", 1, 0.1, 0.1, 8, 8),), {})
    for name, stored in made.items():
        pickled = pickle.dumps(stored, protocol=4)
        # A module's name stands before a MEMOIZE opcode, unlike an import in the user's source.
        named = set(re.findall(rb"rpcloader\.([a-z_.]+)\x94", pickled))
        assert {each for each in named if not each.startswith(b"wire.")} == {b"stored_names"}, name
        assert type(pickle.loads(pickled)) is type(stored)


def test_a_pickled_profile_opens():
    profile = pickle.loads((HERE / "samples/objects-v2/profile.pickle").read_bytes())
    assert profile.samples == 8 and "collating" in repr(profile)
