from pathlib import Path

import torch
from PIL import Image
from ultralytics import YOLO
from witness import record

for number in range(8):
    for folder in ("images", "labels"):
        Path(folder).mkdir(exist_ok=True)
    Image.new("RGB", (64, 64), (30 * number, 99, 0)).save(f"images/{number}.png")
    Path(f"labels/{number}.txt").write_text("0 0.5 0.5 0.6 0.6\n")
Path("data.yaml").write_text(f"{{path: {Path.cwd()}, train: images, val: images, names: [box]}}")


def count_boxes(trainer):
    preprocess = trainer.preprocess_batch

    def counted(batch):
        record(torch.tensor([trainer.epoch, len(batch["cls"])]))
        return preprocess(batch)

    trainer.preprocess_batch = counted


model = YOLO("yolov8n.yaml")
model.add_callback("on_train_start", count_boxes)
still = {"scale": 0, "translate": 0, "plots": False, "amp": False}
# Under pytest it would save into site-packages, which starts other tests' caches afresh.
model.overrides["project"] = str(Path.cwd())
model.train(data="data.yaml", epochs=2, close_mosaic=1, imgsz=64, batch=4, device="cpu", **still)
