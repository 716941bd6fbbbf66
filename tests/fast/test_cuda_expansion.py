import pytest
import torch
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from rpcloader import RemoteDataLoader
from rpcloader.payload.buffers.coded_batch import ExpandsOnDevice
from tests.fast.pictures import MEAN, STD, described, write_folder


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_channel_is_looked_up_in_its_own_table(device, dtype):
    tables, codes = torch.randn(3, 256).to(dtype), torch.randint(256, (4, 3, 20, 30))
    expanded = ExpandsOnDevice(tables.view(-1), codes.byte()).to(device, non_blocking=True)
    expected = torch.stack([tables[channel][codes[:, channel]] for channel in range(3)], 1)
    assert expanded.device.type == device and described(expanded.cpu()) == described(expected)


@pytest.mark.gpu
def test_images_that_a_gpu_expands_are_torchs(heavy_node, tmp_path):
    pytest.importorskip("numba")  # `make wheels` leaves it out, for its size.
    transform = T.Compose([T.Resize((96, 80)), T.ToTensor(), T.Normalize(MEAN, STD)])
    dataset = ImageFolder(write_folder(tmp_path, count=16), transform)
    with RemoteDataLoader(dataset, 2, device="cuda", workers=heavy_node) as loader:
        ours, stats = list(loader), loader.stats()
    assert all(images.is_cuda for images, _ in ours)
    on_cpu = [[tensor.cpu() for tensor in batch] for batch in ours]
    assert described(on_cpu) == described(list(DataLoader(dataset, 2)))
    assert stats["wire_bytes"] < 0.6 * sum(images.nbytes for images, _ in ours)
