import torch
import torchio as tio
from witness import note, record

images = [tio.ScalarImage(tensor=torch.full((1, 4, 4, 4), float(number))) for number in range(6)]
subjects = tio.SubjectsDataset([tio.Subject(image=image) for image in images], transform=note)
torch.manual_seed(0)
in_order = {"shuffle_subjects": False, "shuffle_patches": False}
queue = tio.Queue(subjects, 8, 4, tio.UniformSampler(2), num_workers=2, **in_order)
loader = tio.SubjectsLoader(queue, batch_size=4)
for batch in [*loader, *loader]:
    record(batch["image"][tio.DATA].mean((1, 2, 3, 4)))
