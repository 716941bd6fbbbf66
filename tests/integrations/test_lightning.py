from types import ModuleType

import pytest

from rpcloader import RemoteDataLoader, RpcLoaderWarning
from rpcloader.integrations import lightning
from tests.integrations.ranks import TIMEOUT_S, run_ranks
from tests.integrations.samples import BATCH
from tests.integrations.trace import assert_remote, assert_whole_epochs

pytestmark = [pytest.mark.libraries, pytest.mark.timeout(TIMEOUT_S + 60)]


@pytest.fixture(scope="module")
def alone(nodes, tmp_path_factory):
    return run_ranks("with_lightning", 1, nodes, tmp_path_factory.mktemp("lightning"))


@pytest.fixture(scope="module")
def two_ranks(nodes, tmp_path_factory):
    return run_ranks("with_lightning", 2, nodes, tmp_path_factory.mktemp("lightning"))


@pytest.fixture(params=["alone", "two_ranks"])
def seen(request):
    return request.getfixturevalue(request.param)


def test_fit(seen):
    assert_whole_epochs(*seen["fit"], epochs=2)


def test_validate_keeps_the_options_of_a_loader_made_in_a_hook(seen):
    assert_whole_epochs(*seen["validate"])
    assert set(seen["options"]) == {(RemoteDataLoader, 60, 3, 0)}


def test_predict(seen):
    assert_whole_epochs(*seen["predict"])
    assert seen["predictions"] == [trace.indices for trace in seen["predict"]]


@pytest.mark.parametrize("checkpoint", ["mid", "last", "second", "epoch end"])
def test_a_resumed_fit_goes_on_with_the_same_samples(seen, checkpoint):
    assert_remote(*(trace for _, trace in seen[f"resumed {checkpoint}"]))
    for whole, (step, resumed) in zip(seen["fit"], seen[f"resumed {checkpoint}"], strict=True):
        assert resumed.indices == whole.indices[step * BATCH :]
        assert resumed.draws == whole.draws[step * BATCH :]


@pytest.mark.parametrize("kind", ["SizedStream", "Stream"])
def test_a_stream_resumes_exactly_though_lightning_reads_ahead(alone, kind):
    ((step, whole, resumed),) = alone[kind]
    assert_whole_epochs(whole)
    assert_remote(resumed)
    assert resumed.indices == whole.indices[step * BATCH :]


@pytest.mark.parametrize(
    "case",
    [
        *(
            f"{loader}: {hook}"
            for loader in ("shuffle", "limit", "stream")
            for hook in ("last step", "validation end", "epoch end")
        ),
        "shuffle: in step",
        "combined: epoch end",
        "stateful limit: last step",
        "stream limit: last step",
        "max_steps: epoch end",
        "persistent stream: epoch end",
    ],
)
def test_a_resume_at_an_epochs_boundary_is_exact(alone, case):
    assert alone[case] == [(True, "")]


@pytest.mark.parametrize(
    ("case", "warning"),
    [
        ("renumbered: epoch end", "skips an epoch number"),
        ("persistent validation: validation end", "Give that loader a `generator`"),
        ("another loader: epoch end", "not for this loader"),
    ],
)
def test_a_resume_that_may_not_be_exact_warns(alone, case, warning):
    ((_, warned),) = alone[case]
    assert warning in warned


def test_an_unknown_fit_loop_gets_a_warning_and_a_working_loader(nodes):
    lightning.install(ModuleType("future_lightning"))
    module = {"__name__": "future_lightning.loops.fit_loop"}
    exec(
        "def on_save_checkpoint(self, loader): return loader.state_dict()\n"
        "def setup_data(self, loader): return iter(loader)\n",
        module,
    )
    with RemoteDataLoader(range(3), workers=nodes) as loader:
        next(iter(loader))
        with pytest.warns(RpcLoaderWarning, match="this version of Lightning"):
            loader.load_state_dict(module["on_save_checkpoint"](object(), loader))
        with pytest.warns(RpcLoaderWarning, match="this version of Lightning"):
            assert [int(batch) for batch in module["setup_data"](object(), loader)] == [1, 2]


def test_seed_everything_with_workers(alone):
    ((trace, has_worker_init_fn),) = alone["seeded workers"]
    assert has_worker_init_fn
    assert_whole_epochs(trace)
    assert len(set(trace.draws)) == len(trace.draws)
