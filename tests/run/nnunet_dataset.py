"""Writes what `nnUNetv2_plan_and_preprocess` would, which takes minutes, for a tiny network."""

import json

import numpy as np

NAME = "Dataset001_Squares"
ARCHITECTURE = {
    "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
    "arch_kwargs": {
        "n_stages": 3,
        "features_per_stage": [4, 4, 4],
        "conv_op": "torch.nn.Conv2d",
        "kernel_sizes": [[3, 3]] * 3,
        "strides": [[1, 1], [2, 2], [2, 2]],
        "n_conv_per_stage": 1,
        "n_conv_per_stage_decoder": 1,
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {},
    },
    "_kw_requires_import": ["conv_op", "nonlin"],
}
CONFIGURATION = {
    "data_identifier": "nnUNetPlans_2d",
    "batch_size": 2,
    "patch_size": [32, 32],
    "use_mask_for_norm": [False],
    "batch_dice": True,
    "architecture": ARCHITECTURE,
}


def write_nnunet_dataset(root):
    from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2

    cases = root / NAME / CONFIGURATION["data_identifier"]
    cases.mkdir(parents=True)
    files = {
        "nnUNetPlans": {
            "dataset_name": NAME,
            "plans_name": "nnUNetPlans",
            "configurations": {"2d": CONFIGURATION},
        },
        "dataset": {"channel_names": {"0": "CT"}, "labels": {"background": 0, "square": 1}},
        "dataset_fingerprint": {},
    }
    for name, content in files.items():
        (root / NAME / f"{name}.json").write_text(json.dumps(content))
    labels = np.zeros((1, 4, 48, 48), np.int16)
    labels[..., 16:32, 16:32] = 1
    properties = {"class_locations": {1: np.argwhere(labels == 1)}}
    for number in range(4):
        image = (labels + np.random.default_rng(number).normal(size=labels.shape)).astype("float32")
        nnUNetDatasetBlosc2.save_case(image, labels, properties, str(cases / f"case{number}"))
