"""The path to a real GPU. test_device.py has the same on a simulated one."""

from itertools import islice

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils._pytree import tree_map

from rpcloader import RemoteDataLoader, WorkerPool
from tests.relay import Relay
from tests.scripts import output_of
from tests.toys import BULKY, Augmented, Made, Numbers, assert_same, die, first_time

pytestmark = pytest.mark.gpu

MIB = 1 << 20
FLOATS = 4 * MIB // 4
DELAY_CYCLES = 20_000_000


@pytest.mark.parametrize("width", [2, FLOATS])
def test_batches_are_pinned(pool, width):
    for indices, values in RemoteDataLoader(Numbers(8, width), 2, pin_memory=True, workers=pool):
        assert indices.is_pinned() and values.is_pinned()
        assert (values == indices[:, None]).all()


def test_a_pinned_buffer_is_not_reused_while_the_users_copy_is_pending(pool):
    extremes = []
    for _, values in RemoteDataLoader(Numbers(200, FLOATS), pin_memory=True, workers=pool):
        torch.cuda._sleep(DELAY_CYCLES)
        extremes.append(torch.stack(values.cuda(non_blocking=True).aminmax()))
    assert torch.stack(extremes).tolist() == [[index, index] for index in range(200)]


@pytest.mark.parametrize("own_stream", [False, True])
def test_overlapped_copies_arrive_whole_and_stay_so(pool, own_stream):
    extremes = []
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        for _, values in RemoteDataLoader(Numbers(200, FLOATS), device="cuda", workers=pool):
            early = values.min()
            torch.cuda._sleep(DELAY_CYCLES)
            extremes.append(torch.stack([early, *values.aminmax()]))
        assert torch.stack(extremes).tolist() == [[index] * 3 for index in range(200)]


def test_they_do_for_tensors_that_the_loader_never_sees(pool, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    test_overlapped_copies_arrive_whole_and_stay_so(pool, own_stream=False)


def test_those_tests_would_show_device_memory_that_is_reused_too_early(pool, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    monkeypatch.setattr(torch.cuda.Stream, "wait_stream", lambda *_: None)
    with pytest.raises(AssertionError):
        test_overlapped_copies_arrive_whole_and_stay_so(pool, own_stream=False)


def test_faults_and_a_resume(launchers, tmp_path):
    def loader_on(workers, hook=None, **options):
        torch.manual_seed(0)
        return RemoteDataLoader(Augmented(120, BULKY, hook), 2, True, workers=workers, **options)

    def late_copies(batches):
        for batch in batches:
            torch.cuda._sleep(DELAY_CYCLES)
            yield [tensor.clone() for tensor in batch]

    def dies_once(index):
        return index == 50 and first_time(tmp_path / "died") and die()

    expected = [[tensor.cuda() for tensor in batch] for batch in loader_on(launchers[0].address)]
    with (
        Relay(launchers[1]) as relay,
        WorkerPool([launchers[0].address, relay.address], min_nodes=2) as pool,
    ):
        relay.trip_after = 3 * BULKY * 4
        first = loader_on(pool, dies_once, device="cuda", lookahead=6)
        head = list(late_copies(islice(first, 40)))
        second = loader_on(pool, dies_once, device="cuda", lookahead=6)
        second.load_state_dict(first.state_dict())
        assert_same([*head, *late_copies(second)], expected)
    assert relay.trip_after is None and (tmp_path / "died").exists()


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("encrypt", [False, True])
def test_every_kind_of_tensor_arrives_as_torch_would_copy_it(node, compress, encrypt):
    def make(index):
        pixels = (torch.arange(2 * 3 * 128 * 128).view(2, 3, 128, 128) + index) % 251 / 255
        return {
            "coded": pixels,
            "channels last": pixels.contiguous(memory_format=torch.channels_last),
            "others": [pixels.bfloat16(), pixels > 0.5, pixels.cfloat(), pixels[0, 0, 0, index]],
            "views": [pixels[:, 1], pixels.mT, pixels[:0], pixels[0, 0, 0].expand(3, 128)],
            "sparse": torch.eye(4).to_sparse() * index,
        }

    with WorkerPool(node, compress=compress, encrypt=encrypt) as pool:
        batches = list(RemoteDataLoader(Made(6, make), None, device="cuda", workers=pool))
    assert_same(batches, [tree_map(torch.Tensor.cuda, make(index)) for index in range(6)])
    assert batches[0]["channels last"].is_contiguous(memory_format=torch.channels_last)


def test_so_do_tensors_of_other_layouts_and_classes(pool):
    class Marked(torch.Tensor):
        pass

    def make(_):
        rows = [torch.ones(2, 3), torch.ones(1, 3)]
        nested = [torch.nested.nested_tensor(rows, layout=k) for k in (torch.strided, torch.jagged)]
        return [*nested, torch.eye(2).to_sparse_csr(), torch.ones(2).as_subclass(Marked)]

    [batch] = RemoteDataLoader(Made(1, make), None, device="cuda", workers=pool)
    assert [(type(x), x.layout, x.is_cuda) for x in batch] == [
        (type(x), x.layout, True) for x in make(0)
    ]


def test_a_packed_sequence_keeps_its_sizes_on_the_cpu(pool):
    rows = [torch.ones(length, 2) for length in (3, 1)]
    [batch] = RemoteDataLoader(rows, 2, collate_fn=pack_sequence, device="cuda", workers=pool)
    assert batch.data.is_cuda and batch.batch_sizes.is_cpu
    assert_same(batch.data.cpu(), pack_sequence(rows).data)


def test_device_transform_runs_on_the_device(pool):
    pixels = Made(4, lambda index: torch.full((3, 224, 224), index, dtype=torch.uint8))
    loader = RemoteDataLoader(
        pixels, 2, workers=pool, device="cuda", device_transform=lambda x: (x.is_cuda, x / 2)
    )
    assert [(on_gpu, x[:, 0, 0, 0].tolist()) for on_gpu, x in loader] == [
        (True, [0, 0.5]),
        (True, [1, 1.5]),
    ]


@pytest.mark.parametrize("transform", [None, lambda x: x + torch.tensor(1, device="cuda")])
def test_a_busy_gpu_is_not_taken_for_a_wait_for_data(pool, transform):
    loader = RemoteDataLoader(range(40), workers=pool, device="cuda", device_transform=transform)
    for _ in loader:
        torch.cuda._sleep(5 * DELAY_CYCLES)
    assert loader.stats().verdict == "Bound by the trainer: more nodes would not help."


def test_a_slice_of_an_array_is_not_overwritten_while_the_users_copy_is_pending(pool):
    arrays, extremes = Made(200, lambda index: np.full(FLOATS, index, "f4")), []
    for array in RemoteDataLoader(
        arrays, None, collate_fn=np.asarray, pin_memory=True, workers=pool
    ):
        torch.cuda._sleep(DELAY_CYCLES)
        extremes.append(torch.stack(torch.from_numpy(array)[8:].cuda(non_blocking=True).aminmax()))
    assert torch.stack(extremes).tolist() == [[index, index] for index in range(200)]


def test_device_memory_does_not_grow_from_epoch_to_epoch(pool):
    loader, reserved = RemoteDataLoader(Numbers(8, 4 * FLOATS), device="cuda", workers=pool), []
    for _ in range(12):
        assert sum(values.is_cuda for _, values in loader) == 8
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[2] + 2 * 16 * MIB


def test_a_graph_can_be_captured_while_batches_arrive(pool):
    iterator = iter(RemoteDataLoader(Numbers(40, FLOATS), device="cuda", workers=pool))
    graph, given = torch.cuda.CUDAGraph(), next(iterator)[1].clone()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        doubled = 2 * given
    for index, (_, values) in enumerate(iterator, 1):
        given.copy_(values)
        graph.replay()
        assert (doubled == 2 * index).all()


# In a process of its own: what earlier tests left in torch's caches would hide any growth.
PINNED_BYTES = """
    import sys, torch
    from rpcloader import RemoteDataLoader, WorkerPool

    class Sized:
        def __len__(self):
            return 200

        def __getitem__(self, index):
            mebibytes = 0.3 * 1.013**index if sys.argv[2] == "sorted" else 2.25
            return torch.zeros(int(mebibytes * 2**20), dtype=torch.uint8)

    with WorkerPool(sys.argv[1], max_buffer_bytes=9 * 2**20) as pool:  # Room for two blocks.
        for _ in RemoteDataLoader(Sized(), None, device="cuda", prefetch_factor=32, workers=pool):
            torch.cuda._sleep(20_000_000)
            torch.cuda.synchronize()
    stats = torch.cuda.host_memory_stats()
    print(max(stats["allocated_bytes.peak"], stats.get("reserved_bytes.peak", 0)))
"""


@pytest.mark.parametrize(("sizes", "blocks"), [("equal", 2 + 1 + 3), ("sorted", 2 * (2 + 1 + 3))])
def test_pinned_bytes_are_bounded(node, tmp_path, sizes, blocks):
    pinned = int(output_of(tmp_path, PINNED_BYTES, node, sizes, fresh=True))
    assert 4 * MIB < pinned <= blocks * 4 * MIB


OTHER_ALLOCATOR = """
    import os, sys
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = sys.argv[2]
    import torch
    from rpcloader import RemoteDataLoader

    def filled(index):
        return torch.full((1 << 23,), float(index))

    node = sys.argv[1]
    loader = RemoteDataLoader(range(20), None, collate_fn=filled, device="cuda", workers=node)
    other, extremes = torch.cuda.Stream(), []
    for batch in loader:
        torch.cuda._sleep(100_000_000)
        extremes.append(torch.stack(batch.aminmax()))
        del batch
        if "expandable" in sys.argv[2]:
            torch.cuda.empty_cache()
        with torch.cuda.stream(other):
            torch.full((1 << 23,), -1.0, device="cuda")
    print(torch.stack(extremes).int().tolist())
"""


@pytest.mark.parametrize("setting", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_no_allocator_takes_a_dropped_batch_from_a_step_that_is_queued(node, tmp_path, setting):
    seen = output_of(tmp_path, OTHER_ALLOCATOR, node, setting, fresh=True)
    assert seen.strip() == str([[index, index] for index in range(20)])


SECOND_DEVICE = """
    import sys, torch
    from rpcloader import RemoteDataLoader

    for batch in RemoteDataLoader([torch.ones(1 << 20)] * 4, device="cuda:1", workers=sys.argv[1]):
        assert batch.device.index == 1
    print([torch._C._cuda_hasPrimaryContext(index) for index in range(2)])
"""


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_only_the_chosen_device_gets_a_context(node, tmp_path):
    assert output_of(tmp_path, SECOND_DEVICE, node, fresh=True).strip() == "[False, True]"
