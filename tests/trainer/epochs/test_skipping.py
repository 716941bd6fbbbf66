"""`skip_errors` leaves out samples that fail everywhere, and nothing else."""

import os
from functools import partial
from itertools import islice

import pytest
import torch
from torch.utils.data import Subset

from rpcloader import RemoteDataLoader
from tests.toys import Augmented, Sharded, assert_same, die, indices_of


def corrupt(bad, index):
    if index in bad:
        raise ValueError(f"sample {index} is corrupt")


def loader_on(workers, bad=(), hook=None, **options):
    torch.manual_seed(0)
    dataset = Subset(Augmented(24, hook=hook or partial(corrupt, bad)), range(24))
    return RemoteDataLoader(dataset, 4, workers=workers, **options)


@pytest.mark.parametrize("in_order", [True, False])
def test_bad_samples_are_left_out_logged_and_listed(pool, caplog, in_order):
    loader = loader_on(pool, (5, 6, 20), skip_errors=3, in_order=in_order)
    for _ in range(2):
        batches = list(loader)
        assert len(batches) == 6
        assert sorted(indices_of(batches)) == [n for n in range(24) if n not in (5, 6, 20)]
    listed = sorted((each.epoch, each.position, each.index) for each in loader.skipped)
    assert listed == [(epoch, n // 4, n) for epoch in (0, 1) for n in (5, 6, 20)]
    assert all(
        each.cause == f"ValueError: sample {each.index} is corrupt" for each in loader.skipped
    )
    assert "skipping sample 20 of epoch 1: ValueError: sample 20 is corrupt" in caplog.text


def test_a_sample_that_kills_its_worker_is_left_out_too(node):
    loader = loader_on(node, hook=lambda index: index == 10 and die(), skip_errors=1)
    assert indices_of(loader) == [n for n in range(24) if n != 10]
    assert "SIGKILL" in loader.skipped[0].cause


@pytest.mark.filterwarnings("ignore:.* is (rested|left out)")
def test_a_sample_that_only_one_node_lacks_is_kept(pool):
    def hook(index):
        corrupt(range(4, 8) if os.environ["NODE_NAME"] == "b" else [6], index)

    loader = loader_on(pool, hook=hook, skip_errors=9)
    assert indices_of(loader) == [n for n in range(24) if n != 6]


@pytest.mark.parametrize(
    ("bad", "options"),
    [((5,), {}), ((4, 5, 6, 7), {"skip_errors": 9}), ((0, 4, 5), {"skip_errors": 2})],
    ids=["off", "no good sample", "too many"],
)
def test_a_batch_that_cannot_be_mended_raises_in_its_place(node, bad, options):
    iterator = iter(loader_on(node, bad, **options))
    next(iterator)
    with pytest.raises(ValueError, match="is corrupt") as caught:
        next(iterator)
    assert ("exceed skip_errors=2" in str(caught.value.__notes__)) == (0 in bad)
    assert indices_of(iterator) == [*range(8, 24)]


def test_an_error_of_collate_fn_is_not_blamed_on_a_sample(node):
    loader = loader_on(node, skip_errors=9, collate_fn=lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        next(iter(loader))
    assert not loader.skipped


def test_a_resume_is_exact_and_keeps_the_count(pool, node, tmp_path):
    whole = list(islice(loader_on(pool, (1, 9, 21), skip_errors=2), 5))
    first = loader_on(pool, (1, 9, 21), skip_errors=2)
    head = list(islice(first, 2))
    torch.save(first.state_dict(), tmp_path / "state.pt")
    second = loader_on(node, (1, 9, 21), skip_errors=2)
    second.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    iterator = iter(second)
    assert_same(head + list(islice(iterator, 3)), whole)
    assert [each.index for each in second.skipped] == [1, 9]
    with pytest.raises(ValueError, match="sample 21"):
        next(iterator)


def test_it_is_refused_for_a_stream_and_as_a_flag():
    with pytest.raises(ValueError, match="needs a map-style dataset"):
        RemoteDataLoader(Sharded(), skip_errors=1)
    with pytest.raises(ValueError, match="a number of samples"):
        RemoteDataLoader([0], skip_errors=True)
