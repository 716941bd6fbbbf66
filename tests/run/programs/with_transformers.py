import torch
from transformers import Trainer, TrainingArguments
from witness import Rows, record


class Model(torch.nn.Linear):
    def forward(self, x, labels):
        record(x)
        return {"loss": torch.nn.functional.cross_entropy(super().forward(x), labels)}


arguments = TrainingArguments(
    "output",
    per_device_train_batch_size=4,
    num_train_epochs=2,
    dataloader_num_workers=2,
    eval_strategy="epoch",
    save_strategy="no",
    report_to=[],
    use_cpu=True,
)
Trainer(Model(4, 2), arguments, train_dataset=Rows(), eval_dataset=Rows()).train()
