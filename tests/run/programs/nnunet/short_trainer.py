"""nnU-Net's own trainer, cut down to a few steps in the way that its variants are."""

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from witness import record, with_note


class ShortTrainer(nnUNetTrainer):
    def __init__(self, plans, configuration, fold, dataset_json, device=None):
        super().__init__(plans, configuration, fold, dataset_json, device)
        self.num_epochs, self.num_iterations_per_epoch, self.num_val_iterations_per_epoch = 2, 6, 2
        torch.set_num_threads(1)

    def get_training_transforms(self, *args, **kwargs):
        return with_note(super().get_training_transforms(*args, **kwargs))

    def train_step(self, batch):
        record(batch["data"].double().std())
        return super().train_step(batch)

    def perform_actual_validation(self, save_probabilities=False):
        """It starts eight processes to write predictions, and uses no augmenter."""
