import pytest

from tests.integrations.ranks import run_ranks
from tests.integrations.samples import SIZE
from tests.integrations.trace import assert_whole_epochs


@pytest.fixture(scope="module")
def seen(nodes, tmp_path_factory):
    return run_ranks("ddp", 2, nodes, tmp_path_factory.mktemp("ddp"))


def test_ranks_share_the_nodes_and_split_each_epoch(seen):
    assert_whole_epochs(*seen["train"], epochs=2)
    indices = seen["train"][0].indices
    assert indices[: SIZE // 2] != indices[SIZE // 2 :]
    assert seen["weight"][0] == seen["weight"][1]


def test_ranks_that_are_seeded_alike_augment_differently(seen):
    first, second = seen["train"]
    assert all(ours != theirs for ours, theirs in zip(first.draws, second.draws, strict=True))


def test_no_framework_is_imported(seen):
    assert seen["imported"] == [set(), set()]
