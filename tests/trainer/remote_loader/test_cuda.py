import pytest
import torch

from rpcloader import RemoteDataLoader, WorkerPool
from tests.toys import Made, Numbers

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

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


def test_device_transform_runs_on_the_device(pool):
    pixels = Made(4, lambda index: torch.full((3, 224, 224), index, dtype=torch.uint8))
    loader = RemoteDataLoader(
        pixels, 2, workers=pool, device="cuda", device_transform=lambda x: (x.is_cuda, x / 2)
    )
    assert [(on_gpu, x[:, 0, 0, 0].tolist()) for on_gpu, x in loader] == [
        (True, [0, 0.5]),
        (True, [1, 1.5]),
    ]


def test_pinned_bytes_are_bounded(nodes):
    def pinned_bytes():
        return torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)

    torch.cuda.init()
    before = pinned_bytes()
    with WorkerPool(nodes, max_buffer_bytes=16 * MIB) as pool:
        loader = RemoteDataLoader(
            Numbers(300, FLOATS), device="cuda", prefetch_factor=16, workers=pool
        )
        for _ in loader:
            torch.cuda._sleep(DELAY_CYCLES)
            torch.cuda.synchronize()
            # The budget, the due batch, and those being copied; torch rounds blocks up, too.
            assert pinned_bytes() - before <= 2 * (16 + 3 * 4) * MIB
