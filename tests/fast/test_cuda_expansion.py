import pytest
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from rpcloader import RemoteDataLoader
from tests.fast.pictures import MEAN, STD, described, write_folder


@pytest.mark.gpu
def test_images_that_a_gpu_expands_are_torchs(heavy_node, tmp_path):
    transform = T.Compose([T.Resize((96, 80)), T.ToTensor(), T.Normalize(MEAN, STD)])
    dataset = ImageFolder(write_folder(tmp_path, count=16), transform)
    with RemoteDataLoader(dataset, 2, device="cuda", workers=heavy_node) as loader:
        ours, stats = list(loader), loader.stats()
    assert all(images.is_cuda for images, _ in ours)
    on_cpu = [[tensor.cpu() for tensor in batch] for batch in ours]
    assert described(on_cpu) == described(list(DataLoader(dataset, 2)))
    assert stats["wire_bytes"] < 0.6 * sum(images.nbytes for images, _ in ours)
