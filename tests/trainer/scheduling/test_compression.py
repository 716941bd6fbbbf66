import pytest
import torch
from torch.utils.data import DataLoader

from rpcloader import RemoteDataLoader, WorkerPool
from rpcloader.trainer.scheduling.compression_policy import CompressionPolicy
from tests.relay import Relay
from tests.toys import Made, assert_same

BATCH_BYTES = 19e6


def normalised(index):
    generator = torch.Generator().manual_seed(index)
    pixels = torch.randint(0, 256, (3, 96, 96), generator=generator)
    mean = torch.tensor([0.485, 0.456, 0.406])[:, None, None]
    return (pixels / 255 - mean) / 0.22, index


def saving(loader):
    stats = loader.stats()
    return stats["decoded_bytes"] / stats["wire_bytes"]


@pytest.mark.parametrize("encrypt", [False, True])
@pytest.mark.parametrize("compress", [True, False])
def test_forced_coding_gives_the_same_tensors_from_a_quarter_of_the_bytes(node, compress, encrypt):
    with WorkerPool(node, compress=compress, encrypt=encrypt) as pool:
        loader = RemoteDataLoader(Made(24, normalised), 8, workers=pool)
        assert_same(list(loader), list(DataLoader(Made(24, normalised), 8)))
    assert saving(loader) > 3.8 if compress else saving(loader) == 1


def test_what_does_not_fit_goes_as_it_is_beside_what_does(node):
    def collate(samples):
        images = torch.stack([image for image, _ in samples])
        noise = torch.rand(images.shape, generator=torch.Generator().manual_seed(0))
        last = images.contiguous(memory_format=torch.channels_last)
        return noise, last, images.half(), images.numpy()

    with WorkerPool(node, compress=True) as pool:
        loader = RemoteDataLoader(Made(8, normalised), 4, collate_fn=collate, workers=pool)
        assert_same(list(loader), list(DataLoader(Made(8, normalised), 4, collate_fn=collate)))
    assert 1.5 < saving(loader) < 2.5


def test_erased_patches_arrive_bit_for_bit_and_coded(node):
    def erased(index):
        image, generator = normalised(index)[0], torch.Generator().manual_seed(index)
        image[:, index : index + 20, 30:50] = torch.randn(3, 20, 20, generator=generator)
        return image

    with WorkerPool(node, compress=True) as pool:
        loader = RemoteDataLoader(Made(24, erased), 8, workers=pool)
        assert_same(list(loader), list(DataLoader(Made(24, erased), 8)))
    assert saving(loader) > 3


def test_auto_codes_on_a_slow_link(launchers):
    with Relay(launchers[0], bytes_per_s=5e6) as relay:
        loader = RemoteDataLoader(Made(160, normalised), 4, workers=relay.address)
        assert_same(list(loader), list(DataLoader(Made(160, normalised), 4)))
    assert saving(loader) > 1.3


def share_coded(link_bytes_per_s, raw_s, coded_s, copy_bytes_per_s=3e9):
    """Of batches that the rest of the system could make one every `raw_s`, or `coded_s`."""
    advisor, now, coded = CompressionPolicy(), 0.0, 0
    for _ in range(2000):
        wire = BATCH_BYTES / 4 if advisor.on else BATCH_BYTES
        busy_s = wire / link_bytes_per_s
        now += max(busy_s, coded_s if advisor.on else raw_s)
        coded += advisor.on
        advisor.observe(int(wire), int(BATCH_BYTES), busy_s, wire / copy_bytes_per_s, now)
    return coded / 2000


def test_auto_codes_only_while_the_link_is_the_bottleneck():
    assert share_coded(125e6, raw_s=0.01, coded_s=0.04) > 0.99
    assert share_coded(125e6, raw_s=0.05, coded_s=0.08) > 0.95
    assert share_coded(3e9, raw_s=0.001, coded_s=0.04) == 0
    assert share_coded(125e6, raw_s=0.5, coded_s=0.53) == 0
    assert share_coded(1.1e9, raw_s=0.01, coded_s=0.04, copy_bytes_per_s=5e9) < 0.1
