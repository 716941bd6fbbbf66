import torch
from monai import data, transforms
from witness import note, record

steps = transforms.Compose([transforms.Flipd("x", 0), transforms.Lambda(note)])
volumes = [{"x": torch.arange(4.0).reshape(1, 2, 2) + number} for number in range(8)]
torch.manual_seed(0)
for batch in data.DataLoader(
    data.Dataset(volumes, steps), batch_size=2, shuffle=True, num_workers=2
):
    record(batch["x"])
