import torch
from PIL import Image
from timm.data import create_loader
from witness import note, record


class Pictures(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.transform(Image.new("RGB", (16, 16), (9 * index, 0, 0))), note(index)


torch.manual_seed(0)
for keeps_iterator in (False, True):
    options = {"num_workers": 2, "use_multi_epochs_loader": keeps_iterator}
    loader = create_loader(Pictures(), (3, 8, 8), 2, device=torch.device("cpu"), **options)
    for images, labels in [*loader, *loader]:
        record(images.mean((2, 3)), labels)
