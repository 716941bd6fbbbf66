import pytest
from torch.utils.data import DataLoader

from tests.integrations.programs.with_accelerate import SKIPPED
from tests.integrations.ranks import TIMEOUT_S, run_ranks
from tests.integrations.samples import BATCH, SIZE
from tests.integrations.trace import assert_remote, assert_whole_epochs

pytestmark = [pytest.mark.libraries, pytest.mark.timeout(TIMEOUT_S + 60)]


DONE = SKIPPED * BATCH


@pytest.fixture(scope="module", params=[1, 2], ids=["alone", "two_ranks"])
def world_size(request):
    return request.param


@pytest.fixture(scope="module")
def seen(world_size, nodes, tmp_path_factory):
    return run_ranks("with_accelerate", world_size, nodes, tmp_path_factory.mktemp("accelerate"))


def assert_resumed(wholes, resumed):
    assert_remote(*resumed)
    assert [trace.indices for trace in resumed] == [trace.indices[DONE:] for trace in wholes]


def test_prepare_loads_a_plain_dataset_remotely_in_either_import_order(seen, world_size):
    assert set(seen["imported first"]) == {world_size > 1}
    assert_whole_epochs(*seen["plain dataset"])


def test_torchs_loader_stays_local_and_gives_the_same_order(seen):
    for remote, (local, kind) in zip(seen["plain dataset"], seen["torch"], strict=True):
        assert kind is DataLoader
        assert local.witness.read()[1] == {"trainer"}
        assert remote.indices == local.indices


def test_skip_first_batches(seen):
    assert_resumed(seen["plain dataset"], seen["skipped"])


def test_skip_first_batches_of_a_loader_that_was_not_prepared(seen):
    for trace in seen["unprepared"]:
        assert_remote(trace)
        assert trace.indices == list(range(DONE, SIZE))


def test_prepare_over_a_handle_keeps_the_options_and_the_stats(seen, world_size):
    assert_whole_epochs(*seen["handle"], epochs=2)
    assert all(draw <= 0 for trace in seen["handle"] for draw in trace.draws)
    for original, prepared, skipping in seen["options"]:
        assert original == prepared == skipping
        assert original["num_workers"] == 0
    assert set(seen["batches counted"]) == {2 * SIZE // BATCH // world_size}


def test_a_plain_loader_over_a_wrapped_handle_turns_remote(seen):
    assert_whole_epochs(*seen["wrapper"])


@pytest.mark.parametrize("dispatch", [True, False])
def test_iterable_datasets_follow_set_epoch_and_skip(seen, world_size, dispatch):
    runs, share = seen[f"stream dispatch={dispatch}"], SIZE // world_size
    assert_whole_epochs(*(trace for trace, _ in runs), epochs=2)
    for trace, skipped in runs:
        assert trace.indices[share:] == [(index + 1) % SIZE for index in trace.indices[:share]]
        assert skipped == trace.indices[DONE:share]


def test_the_stateful_option_resumes_with_the_same_draws(seen):
    wholes, resumed = zip(*seen["stateful"], strict=True)
    assert_whole_epochs(*wholes)
    assert_resumed(wholes, resumed)
    assert [trace.draws for trace in resumed] == [trace.draws[DONE:] for trace in wholes]


def test_a_state_that_would_lose_dispatched_batches_is_refused(seen, world_size):
    for refusal in seen["stateful dispatch"]:
        assert "skip_first_batches" in refusal if world_size > 1 else refusal is None


def test_preparing_again_and_again_does_not_pile_up_workers(seen, nodes):
    assert all(1 <= len(templates) <= len(nodes) for templates in seen["templates"])


def test_the_transformers_trainer_trains_and_evaluates(seen):
    assert_whole_epochs(*seen["trainer"], epochs=2)
    assert_whole_epochs(*seen["trainer evaluated"], epochs=2)


def test_the_transformers_trainer_resumes(seen):
    assert_resumed(seen["trainer"], seen["trainer resumed"])
