"""Jobs of 3, 1 and 2 ranks in turn, each of which resumes from the earlier ones' checkpoints."""

from itertools import chain

import pytest

from tests.integrations.ranks import TIMEOUT_S, run_ranks

pytestmark = [pytest.mark.libraries, pytest.mark.timeout(3 * TIMEOUT_S)]

LENGTH = 47


def run_jobs(program, nodes, folder):
    seen = {}
    for world_size in (3, 1, 2):
        (folder / str(world_size)).mkdir()
        seen |= run_ranks(program, world_size, nodes, folder / str(world_size))
    return seen


@pytest.fixture(scope="module")
def ddp(nodes, tmp_path_factory):
    return run_jobs("resized_ddp", nodes, tmp_path_factory.mktemp("ddp"))


@pytest.fixture(scope="module")
def fits(nodes, tmp_path_factory):
    return run_jobs("resized_lightning", nodes, tmp_path_factory.mktemp("lightning"))


def samples(ranks, epoch, steps=None):
    """In the epoch's order. All ranks must have made the same steps."""
    assert len({len(epochs[epoch]) for epochs in ranks}) == 1
    shares = (chain(*epochs[epoch][:steps]) for epochs in ranks)
    return [tuple(sample) for sample in chain(*zip(*shares, strict=True))]


def assert_one_epoch(seen, whole):
    assert seen[:LENGTH] == whole[:LENGTH] and len(seen) <= LENGTH + 1
    assert sorted(sample[0] for sample in seen[:LENGTH]) == [*range(LENGTH)]


@pytest.mark.parametrize("runs", [["3", "3 to 2"], ["1", "1 to 2"], ["3", "3 to 1", "3 to 1 to 2"]])
def test_ddp_goes_on_with_the_same_samples_and_draws(ddp, runs):
    head = [sample for run in runs[:-1] for sample in samples(ddp[run], 0, steps=2)]
    assert_one_epoch(head + samples(ddp[runs[-1]], 0), samples(ddp[runs[0]], 0))
    assert samples(ddp[runs[-1]], 1) == samples(ddp["2"], 1)


def batches(fits, case, worlds):
    return [rank["batches"] for rank in fits[f"{case}, {worlds}"]]


@pytest.mark.parametrize("saved", ["3", "1"])
@pytest.mark.parametrize(
    ("case", "steps"),
    [
        *((case, 2) for case in ("step end", "in step", "validation end")),
        *((case, 2) for case in ("max_steps", "accumulation", "estimate")),
        ("in last step", -1),
    ],
)
def test_lightning_finishes_the_epoch_and_validates_at_its_end(fits, case, steps, saved):
    old, new = batches(fits, case, saved), batches(fits, case, f"{saved} to 2")
    assert_one_epoch(samples(old, 0, steps) + samples(new, 0), samples(old, 0))
    assert len(samples(new, 1)) == LENGTH + 1
    for rank in fits[f"{case}, {saved} to 2"]:
        assert [done[-1] for done in rank["validated"]] == list(map(len, rank["batches"]))
        assert rank["decays"] == 2


def test_lightning_resumes_twice_in_one_epoch(fits):
    first, second, third = (batches(fits, "step end", w) for w in ("3", "3 to 1", "3 to 1 to 2"))
    seen = samples(first, 0, 2) + samples(second, 0, 2) + samples(third, 0)
    assert_one_epoch(seen, samples(first, 0))


@pytest.mark.parametrize("saved", ["3", "1"])
@pytest.mark.parametrize(
    ("case", "steps"),
    [("last step", 12), ("epoch end", 12), ("drop_last: step end", 3), ("drop_last: in step", 3)],
)
def test_lightning_goes_on_with_a_whole_epoch_if_no_batch_is_left(fits, case, steps, saved):
    for rank in fits[f"{case}, {saved} to 2"]:
        assert list(map(len, rank["batches"])) == [0, steps]
        assert rank["validated"][1] == [steps] and rank["decays"] == 2
    seen = samples(batches(fits, case, f"{saved} to 2"), 1)
    assert sorted(sample[0] for sample in seen[:LENGTH]) == [*range(LENGTH)]


@pytest.mark.parametrize(
    ("case", "worlds", "steps"),
    [
        ("limit of steps", "3 to 2", [5, 7]),
        ("limit of steps", "1 to 2", [5, 7]),
        ("limit of steps", "3 to 1 to 2", [3, 7]),
        ("limit as a share", "3 to 2", [3, 6]),
        ("limit as a share", "1 to 2", [5, 6]),
    ],
)
def test_lightning_keeps_to_its_limit(fits, case, worlds, steps):
    assert [list(map(len, epochs)) for epochs in batches(fits, case, worlds)] == [steps] * 2
