"""Datasets, iterators and samplers of generated shapes must give what torch gives with them."""

import warnings
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset

from rpcloader import RemoteDataLoader, RemoteDataset, RpcLoaderWarning
from tests.scripts import output_of
from tests.toys import Numbers, die, first_time
from tests.trainer.remote_loader.shapes import (
    ITERATORS,
    QUIRKS,
    BadLength,
    Listed,
    class_of,
    first_field,
    shaped,
)

pytestmark = pytest.mark.filterwarnings("ignore::rpcloader.RpcLoaderWarning")


def plain(batches):
    # Bounded, as a fault here tends to repeat a batch for ever.
    return [torch.as_tensor(batch).tolist() for batch in islice(batches, 40)]


SHAPES = {
    "quirk": st.sampled_from(QUIRKS),
    "is_iterator": st.booleans(),
    "iterator": st.sampled_from(ITERATORS),
    "length": st.integers(0, 9),
    "batch_size": st.none() | st.integers(1, 3),
}


@settings(max_examples=60)
@given(streams=st.integers(0, 2), upset=st.sampled_from([None, "resume", "death"]), **SHAPES)
def test_streams(pool, tmp_path_factory, streams, upset, batch_size, **shape):
    marker = tmp_path_factory.mktemp("shape") / "died"
    options = {"batch_size": batch_size, "num_workers": streams}
    expected = plain(DataLoader(shaped(**shape), **options))

    def hook(index):
        return upset == "death" and index == shape["length"] - 1 and first_time(marker) and die()

    def loader():
        return RemoteDataLoader(shaped(**shape, hook=hook), workers=pool, **options)

    first, head = loader(), []
    if upset == "resume" and len(expected) > 2:
        head, state = plain(islice(first, 2)), first.state_dict()
        first = loader()
        first.load_state_dict(state)
    assert head + plain(first) == expected


@settings(max_examples=30)
@given(dataset_quirk=st.sampled_from(QUIRKS), **SHAPES)
def test_samplers_and_map_style_datasets(pool, dataset_quirk, batch_size, **shape):
    def run(kind, **options):
        dataset, sampler = class_of(dataset_quirk, Numbers)(9), shaped(**shape, base=object)
        options = {"batch_size": batch_size, "collate_fn": first_field} | options
        loader = kind(dataset, sampler=sampler, **options)
        return [plain(loader) for _ in range(2)]

    if shape["is_iterator"] or shape["iterator"] is not Listed:
        batch_size = None  # torch's own BatchSampler calls iter() again for each batch.
    assert run(RemoteDataLoader, workers=pool) == run(DataLoader)


def test_an_open_npz_in_a_remote_dataset(node, tmp_path):
    class Archive(Numbers):
        def __init__(self):
            super().__init__(8)
            self.arrays = np.load(tmp_path / "arrays.npz")

        def __getitem__(self, index):
            return self.arrays[str(index)]

        def names(self):
            return len(self.arrays)

    np.savez_compressed(tmp_path / "arrays.npz", **{str(n): np.full(9000, n) for n in range(8)})
    dataset = RemoteDataset(node, Archive)
    assert [int(batch[0, 0]) for batch in RemoteDataLoader(dataset)] == [*range(8)]
    assert dataset.names() == 8


def test_a_length_that_raises_is_shown_only_to_whoever_asks(node):
    dataset = RemoteDataset(node, class_of(BadLength, Numbers))
    assert dataset[3][0] == 3
    with pytest.raises(RuntimeError, match="no length"):
        len(dataset)


def test_a_stream_that_outruns_its_length_gets_torchs_warning(pool):
    class Unsharded(IterableDataset):
        def __len__(self):
            return 4

        def __iter__(self):
            return iter(range(4))

    loader = RemoteDataLoader(Unsharded(), None, num_workers=2, workers=pool)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RpcLoaderWarning)
        assert len(plain(loader)) == 8
    assert len(loader) == 4
    with pytest.warns(UserWarning, match=r"Length of IterableDataset <.* be 4\(when .* but 5 sam"):
        plain(loader)


def test_datapipes_and_plain_pickle_find_the_scripts_functions(node, tmp_path):
    script = """
        import pickle, sys
        from torch.utils.data.datapipes.iter import IterableWrapper
        from torch.utils.data.datapipes.map import SequenceWrapper
        from rpcloader import RemoteDataLoader

        def double(x):
            return 2 * x

        def again(batch):
            return pickle.loads(pickle.dumps(double))(batch)

        for pipe in (IterableWrapper(range(3)), SequenceWrapper(range(3))):
            options = {"num_workers": 1, "collate_fn": again, "workers": sys.argv[1]}
            print(list(RemoteDataLoader(pipe.map(double), None, **options)))
    """
    assert output_of(tmp_path, script, node) == "[0, 4, 8]\n" * 2
