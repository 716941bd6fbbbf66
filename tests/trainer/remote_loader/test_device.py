"""The path to a GPU, on a simulated one. test_cuda.py has the same on a real one."""

import collections
import dataclasses
import time
import types
from itertools import count, islice

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from rpcloader import RemoteDataLoader, WorkerPool
from rpcloader.trainer.remote_loader import accelerator, device_transfer
from tests.relay import Relay
from tests.simulated_gpu import Event, SimulatedGpu, Stream
from tests.toys import BULKY, Augmented, Made, Numbers, Sharded, assert_same, die, first_time

MIB = 1 << 20


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(accelerator, "accelerator", SimulatedGpu())
    monkeypatch.setattr(device_transfer, "_consumer_streams", collections.defaultdict(dict))
    return accelerator.accelerator


def seen_by(gpu, batches):
    """What kernels that run as late as they may would read. No batch is kept."""
    seen = list(map(gpu.download, batches))
    gpu.synchronize()
    return seen


def loader_on(workers, dataset, batch_size=2, **options):
    torch.manual_seed(0)
    return RemoteDataLoader(dataset, batch_size, workers=workers, **options)


@settings(max_examples=15)
@given(
    length=st.integers(1, 40),
    batch_size=st.integers(1, 3),
    width=st.sampled_from([1, BULKY]),
    streams=st.sampled_from([None, 1, 2]),
    prefetch_factor=st.none() | st.integers(1, 3),
)
def test_the_same_batches_as_torch(pool, gpu, length, batch_size, width, streams, prefetch_factor):
    dataset = Numbers(length, width) if streams is None else Sharded(length)
    options = {"shuffle": True} if streams is None else {"num_workers": streams}
    torch.manual_seed(0)
    theirs = DataLoader(dataset, batch_size, **options)
    expected = [*theirs, *theirs]
    ours = loader_on(
        pool, dataset, batch_size, device="cuda", prefetch_factor=prefetch_factor, **options
    )
    assert_same(seen_by(gpu, ours) + seen_by(gpu, ours), expected)


def test_the_simulation_shows_device_memory_that_is_reused_too_early(pool, gpu, monkeypatch):
    monkeypatch.setattr(Stream, "wait_stream", lambda *_: None)
    with pytest.raises(AssertionError, match="not equal"):
        seen = seen_by(gpu, loader_on(pool, Numbers(40, BULKY), device="cuda"))
        assert_same(seen, list(DataLoader(Numbers(40, BULKY), 2)))


def test_faults_and_a_resume(launchers, gpu, tmp_path):
    def dataset(hook=None):
        return Augmented(120, BULKY, hook)

    expected = list(loader_on(launchers[0].address, dataset(), shuffle=True))
    dying = dataset(lambda index: index == 50 and first_time(tmp_path / "died") and die())
    with (
        Relay(launchers[1]) as relay,
        WorkerPool([launchers[0].address, relay.address], min_nodes=2) as pool,
    ):
        relay.trip_after = 3 * BULKY * 4
        # With a long lookahead, the node that is ready first may load all before the other is.
        options = {"shuffle": True, "device": "cuda", "lookahead": 6}
        first = loader_on(pool, dying, **options)
        head = seen_by(gpu, islice(first, 40))
        second = loader_on(pool, dying, **options)
        second.load_state_dict(first.state_dict())
        assert_same(head + seen_by(gpu, second), expected)
    assert relay.trip_after is None and (tmp_path / "died").exists()


@pytest.mark.parametrize("as_array", [False, True])
def test_a_users_own_copy_of_a_slice_is_never_overwritten(node, gpu, as_array):
    def make(index):
        values = torch.full((BULKY,), float(index))
        return values.numpy() if as_array else values

    seen = []
    for batch in loader_on(node, Made(30, make), None, collate_fn=lambda x: x, pin_memory=True):
        assert as_array or gpu.is_pinned(batch)
        source = torch.from_numpy(batch[8:]) if as_array else batch[8:]
        seen.append(gpu.download(gpu.upload(source, non_blocking=True)))
    gpu.synchronize()
    assert [values.unique().tolist() for values in seen] == [[index] for index in range(30)]


def test_device_memory_does_not_grow_from_epoch_to_epoch(node, gpu):
    loader = loader_on(node, Numbers(12, BULKY), device="cuda")
    for _ in range(12):
        seen_by(gpu, loader)
    assert gpu.reserved_bytes <= 3 * (2 * BULKY * 4 + 16)


def test_only_the_chosen_device_gets_a_context(node, gpu):
    assert len(list(loader_on(node, Numbers(4), device="cuda:1"))) == 2
    assert gpu.contexts == {1}


@pytest.mark.parametrize(
    ("size_of", "budget", "blocks"),
    [
        (lambda _: 9 * MIB // 4, 2 << 30, 12),
        (lambda _: 9 * MIB // 4, 9 * MIB, 2 + 1 + 3),
        (lambda index: int(0.3 * MIB * 1.04**index), 9 * MIB, 2 * (2 + 1 + 3)),
    ],
    ids=["ample budget", "tight budget", "sorted by length"],
)
def test_pinned_memory_is_bounded_in_rounded_blocks(node, gpu, size_of, budget, blocks):
    dataset = Made(60, lambda index: torch.zeros(size_of(index), dtype=torch.uint8))
    with WorkerPool(node, max_buffer_bytes=budget) as pool:
        loader = loader_on(pool, dataset, None, device="cuda", prefetch_factor=32)
        for _ in loader:
            time.sleep(0.01)  # A step, so that the nodes get far ahead.
    assert 4 * MIB < gpu.pinned_bytes <= blocks * 4 * MIB


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: object


class Slotted:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x


class OnlyPins:
    def __init__(self, x):
        self.x, self.itself = x, self

    def pin_memory(self):
        return self


class MovesItself:
    def __init__(self, x):
        self.x = x

    def to(self, device, non_blocking=False):
        self.x = self.x.to(device, non_blocking=non_blocking)
        return self


@pytest.mark.parametrize(
    "wrap",
    [
        Frozen,
        Slotted,
        OnlyPins,
        MovesItself,
        lambda x: types.SimpleNamespace(x=x),
        lambda x: collections.deque([x]),
    ],
)
def test_tensors_are_moved_out_of_any_batch_and_the_copy_overlaps(node, gpu, wrap):
    dataset = Made(6, lambda index: wrap(torch.full((BULKY,), index)))
    loader = loader_on(node, dataset, None, collate_fn=lambda x: x, device="cuda")
    seen = seen_by(gpu, (b[0] if isinstance(b, collections.deque) else b.x for b in loader))
    assert [values.unique().item() for values in seen] == [*range(6)]
    assert gpu.overlapped_copies == gpu.recorded == 6


@pytest.mark.parametrize("dataset", [Numbers(40), Sharded(40)], ids=["map-style", "stream"])
def test_ctrl_c_while_the_next_batch_is_staged_loses_nothing(node, gpu, monkeypatch, dataset):
    loader = loader_on(node, dataset, num_workers=1, device="cuda")
    iterator, pin = iter(loader), gpu.pin
    batches = [gpu.download(next(iterator))]

    def interrupted_for_a_later_batch(batch):
        if int(batch[0][0]) > 2 * len(batches):
            monkeypatch.setattr(gpu, "pin", pin)
            raise KeyboardInterrupt
        return pin(batch)

    monkeypatch.setattr(gpu, "pin", interrupted_for_a_later_batch)
    with pytest.raises(KeyboardInterrupt):
        while True:
            time.sleep(0.01)  # A step, during which the following batch arrives.
            batches.append(gpu.download(next(iterator)))
    batches += seen_by(gpu, iterator)
    assert torch.cat([batch[0] for batch in batches]).tolist() == [*range(40)]


class HalvesItself(MovesItself):
    def to(self, device, non_blocking=False):
        self.x.div_(2)
        return super().to(device, non_blocking)


@pytest.mark.parametrize("streams", [0, 2])
def test_ctrl_c_does_not_have_a_batch_changed_in_place_twice(node, gpu, monkeypatch, streams):
    def collate(samples):
        return HalvesItself(torch.tensor([float(samples[0][0])]))

    def interrupted_now_and_then(tensor, non_blocking):
        if next(uploads) in (3, 9, 16):
            raise KeyboardInterrupt
        return upload(tensor, non_blocking)

    upload, uploads, seen, interrupts = gpu.upload, count(), [], 0
    monkeypatch.setattr(gpu, "upload", interrupted_now_and_then)
    dataset = Sharded(24) if streams else Numbers(24)
    options = {"num_workers": streams, "collate_fn": collate, "device": "cuda"}
    iterator = iter(loader_on(node, dataset, 1, **options))
    while len(seen) < 24:
        try:
            seen.append(gpu.download(next(iterator).x))
        except KeyboardInterrupt:
            interrupts += 1
    gpu.synchronize()
    assert interrupts == 3 and sorted(2 * x.item() for x in seen) == [*range(24)]


@pytest.mark.parametrize("slow", ["earlier steps", "device_transform"])
def test_time_on_the_device_is_not_a_wait_for_data(node, gpu, monkeypatch, slow):
    def slowly(value):
        time.sleep(0.02)
        return value

    if slow == "earlier steps":
        synchronize = Event.synchronize
        monkeypatch.setattr(Event, "synchronize", lambda event: synchronize(slowly(event)))
    transform = slowly if slow == "device_transform" else None
    loader = loader_on(node, range(12), 1, device="cuda", device_transform=transform)
    assert len(list(loader)) == 12
    assert 0 < loader.stats()["wait_share"] < 0.5


@pytest.mark.parametrize("base", [dict, collections.UserDict, list, tuple])
def test_a_container_with_a_to_of_its_own_moves_itself(node, base):
    class Batch(base):
        def to(self, device):
            return f"moved to {device}"

    class Inventive(dict):
        def __getattr__(self, name):
            if name.startswith("__"):
                raise AttributeError(name)
            return str

    def collate(_):
        return [Batch(), Inventive(x=torch.ones(1))]

    [[own, plain]] = RemoteDataLoader([0], collate_fn=collate, workers=node, device="meta")
    assert own == "moved to meta" and plain["x"].is_meta
