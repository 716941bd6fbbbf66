"""The README's command trains on an ImageFolder through two launchers, exactly as torch does."""

import sys

from examples.photos import write_image_folder
from tests.run.helpers import RUN, finished, said
from tests.scripts import write_files

TRAIN = """
    import sys, torch
    from torch import nn
    from torchvision import datasets, transforms

    torch.multiprocessing.set_start_method("fork")
    torch.manual_seed(0)
    steps = [transforms.RandomResizedCrop(32), transforms.RandomHorizontalFlip()]
    steps += [transforms.ColorJitter(0.3, 0.3), transforms.ToTensor()]
    photos = datasets.ImageFolder("photos", transforms.Compose(steps))
    loader = torch.utils.data.DataLoader(photos, 4, shuffle=True, num_workers=int(sys.argv[1]))
    model = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.Dropout(), nn.Flatten(), nn.Linear(64, 8))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for epoch in range(3):
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print(loss.item())
"""


def test_seeding_by_worker_gives_torchs_loss_curve(heavy_node, node, tmp_path):
    write_image_folder(tmp_path / "photos", per_class=3)
    write_files(tmp_path, {"train.py": TRAIN})
    flags = ["--workers", f"{heavy_node},{node}", "--seeding", "worker", "--num-workers", "2"]
    served = finished([*RUN, *flags, "--", sys.executable, "train.py", 0], tmp_path)
    assert served.returncode == 0, served.stderr
    assert "72 samples" in said(served)[-1]
    assert served.stdout == finished([sys.executable, "train.py", 2], tmp_path).stdout
    assert len(set(served.stdout.split())) == 18
