"""A KeyboardInterrupt at any line inside next() must lose nothing, or say so."""

import random
import sys
from pathlib import Path

import pytest
import torch

import rpcloader
from rpcloader import RemoteDataLoader, RpcLoaderError
from tests.toys import Augmented, Resumable, Sharded, assert_same

PACKAGE = str(Path(rpcloader.__file__).parent)


def doubled_in_place(batch):
    batch[-1].mul_(2)
    return batch


LOADERS = {
    "map-style": lambda: (Augmented(160), {"shuffle": True, "lookahead": 9}),
    "out of order": lambda: (Augmented(160), {"in_order": False}),
    "streams": lambda: (Sharded(120), {"num_workers": 2}),
    "streams with a state": lambda: (Resumable(120), {"num_workers": 2}),
    "torch's workers": lambda: (Augmented(120), {"num_workers": 2, "seeding": "worker"}),
}


def next_or_interrupt(iterator, lines):
    """Raises KeyboardInterrupt before that many of our own lines have run, if so many do."""

    def trace(frame, event, _):
        nonlocal lines
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        # Python handles no signal between a function's last line and its return.
        lines -= event == "line"
        if lines < 0 and event == "line":
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        return next(iterator, None)
    finally:
        sys.settrace(None)


@pytest.mark.parametrize("reaction", ["go on", "resume"])
@pytest.mark.parametrize("kind", LOADERS)
def test_no_batch_is_lost_or_repeated(pool, kind, reaction):
    def new_loader():
        torch.manual_seed(0)
        dataset, options = LOADERS[kind]()
        return RemoteDataLoader(
            dataset, 2, workers=pool, device_transform=doubled_in_place, **options
        )

    expected, loader, chance = list(new_loader()), new_loader(), random.Random(0)
    iterator, batches, interrupts = iter(loader), [], 0
    while len(batches) < len(expected):
        try:
            batches.append(
                next_or_interrupt(iterator, chance.randrange(320) if interrupts < 300 else 1e9)
            )
            continue
        except KeyboardInterrupt:
            interrupts += 1
            if reaction == "go on" or interrupts % 8:
                continue
        except RpcLoaderError as error:
            assert "sampler was interrupted" in str(error)
        loader.load_state_dict(loader.state_dict())
        iterator = iter(loader)
        batches.append(next(iterator))
    assert not list(iterator) and interrupts > 20
    if kind == "out of order":
        batches.sort(key=lambda batch: int(batch[0][0]))
        expected.sort(key=lambda batch: int(batch[0][0]))
    assert_same(batches, expected)


def test_an_epoch_that_was_interrupted_as_it_began_can_be_resumed():
    def new_loader():
        torch.manual_seed(0)
        return RemoteDataLoader(range(6), 2, shuffle=True, workers="inline")

    expected = list(new_loader())
    for lines in range(0, 100, 2):
        loader = new_loader()
        iterator = iter(loader)
        with pytest.raises(KeyboardInterrupt):
            next_or_interrupt(iterator, lines)
        try:
            batches = [next(iterator)]
        except RpcLoaderError as error:
            assert "sampler was interrupted" in str(error)
            batches = []
        resumed = new_loader()
        resumed.load_state_dict(loader.state_dict())
        assert_same(batches + list(resumed), expected)
