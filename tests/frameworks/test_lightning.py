import pytest

from rpcloader import RemoteDataLoader
from tests.frameworks.ranks import TIMEOUT_S, run_ranks
from tests.frameworks.samples import BATCH
from tests.frameworks.trace import assert_remote, assert_whole_epochs

pytestmark = pytest.mark.timeout(TIMEOUT_S + 60)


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


@pytest.mark.parametrize("checkpoint", ["mid", "last", "second"])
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


def test_seed_everything_with_workers(alone):
    ((trace, has_worker_init_fn),) = alone["seeded workers"]
    assert has_worker_init_fn
    assert_whole_epochs(trace)
    assert len(set(trace.draws)) == len(trace.draws)
