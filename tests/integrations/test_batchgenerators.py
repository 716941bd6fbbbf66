"""batchgenerators' two augmenters under install(), against their own processes."""

import os
from importlib import import_module
from itertools import islice

import numpy as np
import pytest
import torch

import rpcloader
from rpcloader import RpcLoaderError, RpcLoaderWarning
from tests.integrations.samples import Witness

pytestmark = [
    pytest.mark.libraries,
    pytest.mark.filterwarnings("error::rpcloader.RpcLoaderWarning"),
]


def augmenter(name, *args, **kwargs):

    module = "nondet_multi_threaded_augmenter" if "NonDet" in name else "multi_threaded_augmenter"
    return getattr(import_module(f"batchgenerators.dataloading.{module}"), name)(*args, **kwargs)


def patches(witness, processes=2, size=42, **options):
    from batchgenerators.dataloading.data_loader import DataLoader

    class Patches(DataLoader):
        def generate_train_batch(self):
            indices = self.get_indices()
            witness.note(indices[0])
            return {"data": self._data[indices, 0], "noise": np.random.rand(1)}

    # The data is too large to be carried to a lost worker's replacement, unlike the position.
    data = np.arange(size, dtype=float)[:, None].repeat(1000, 1)
    generator = Patches(data, 2, processes, seed_for_shuffle=0, **options)
    generator.indices = list(range(size))
    return generator


def doubled(data, noise):
    return {"data": 2 * data, "noise": noise}


def rows(batches):
    return [[*batch["data"].tolist(), *batch["noise"].tolist()] for batch in batches]


@pytest.fixture
def witness(tmp_path):
    return Witness(tmp_path)


def test_the_finite_augmenter_gives_its_own_batches_and_draws_through_a_loss(
    node, start_node, witness, tmp_path
):
    def run(witness, after_first_pass=lambda: None):
        batches = augmenter("MultiThreadedAugmenter", patches(witness), doubled, 2, seeds=[1, 2])
        passes = [rows(batches), rows(islice(batches, 3))]
        after_first_pass()
        passes += [rows(batches), rows(batches)]
        batches.restart()
        passes.append(rows(batches))
        batches._finish()
        return passes

    doomed = start_node(name="doomed")
    with rpcloader.install(rpcloader.WorkerPool([node, doomed.address], min_nodes=1)):
        ours = run(witness, doomed.kill)
    assert ours == run(Witness(tmp_path)) and len(ours[0]) == 21
    assert "a" in witness.read()[1] <= {"a", "doomed"}


@pytest.mark.parametrize("name", ["NonDetMultiThreadedAugmenter", "MultiThreadedAugmenter"])
def test_endless_batches_come_from_the_nodes_and_differ(nodes, witness, name, capsys):
    before = torch.get_rng_state()
    with rpcloader.install(nodes):
        batches = augmenter(name, patches(witness, infinite=True), doubled, 2, pin_memory=True)
        first, later = next(batches), rows(islice(batches, 20))
        assert type(first["data"]) is np.ndarray and not batches._processes
        batches._finish()
    assert len({noise for *_, noise in later}) == 20 and all(row[0] % 2 == 0 for row in later)
    assert witness.read()[1] and witness.read()[1] <= {"a", "b"}
    assert torch.equal(before, torch.get_rng_state())
    assert f"{name}(RandomBatches): 21 samples" in capsys.readouterr().err


def test_a_killed_node_does_not_change_seeded_endless_batches(node, start_node, witness):
    def run(workers, interrupt):
        with rpcloader.install(workers):
            generator = patches(witness, infinite=True)
            batches = augmenter("NonDetMultiThreadedAugmenter", generator, None, 2, seeds=[1, 2])
            first = rows(islice(batches, 5))
            interrupt()
            later = rows(islice(batches, 300))
            batches._finish()
        return first + later

    doomed = start_node(name="doomed")
    assert run([node, doomed.address], doomed.kill) == run(node, lambda: None)


class Uneven:
    """Process 0 ends its pass first."""

    def set_thread_id(self, number):
        self.batches = iter([{}] * (1 + 2 * number))

    def __next__(self):
        return next(self.batches)


def test_passes_that_batchgenerators_would_mix_are_refused(node):
    with rpcloader.install(node):
        batches = augmenter("MultiThreadedAugmenter", Uneven(), None, 2)
        with pytest.raises(RpcLoaderError, match="process 0 of this MultiThreadedAugmenter has"):
            list(batches)
        batches._finish()


class Placed:
    def __init__(self, extra=None):
        self.extra = extra

    def set_thread_id(self, number):
        pass

    def __next__(self):
        return {"is_on_a_node": "NODE_NAME" in os.environ}


@pytest.mark.parametrize(
    ("extra", "cause"), [((row for row in ()), "pickle"), (None, "not those that torch")]
)
def test_one_that_the_nodes_cannot_serve_starts_its_own_processes(node, extra, cause):
    with rpcloader.install(node), pytest.warns(RpcLoaderWarning, match=cause):
        batches = augmenter("NonDetMultiThreadedAugmenter", Placed(extra), None, 1)
        assert list(islice(batches, 3)) == [{"is_on_a_node": False}] * 3
        batches._finish()


class InTurn:
    def set_thread_id(self, number):
        self.next = number

    def __next__(self):
        self.next += 2
        return {"index": self.next - 2}


def test_an_endless_generator_that_keeps_its_place_keeps_its_processes(nodes):
    with rpcloader.install(nodes):
        batches = augmenter("NonDetMultiThreadedAugmenter", InTurn(), None, 2)
        assert [batch["index"] for batch in islice(batches, 12)] == list(range(12))
        assert not batches._processes
        batches._finish()
