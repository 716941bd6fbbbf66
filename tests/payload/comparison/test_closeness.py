"""What another CPU's kernels do to an array is no difference, and what a fault does is one."""

import numpy as np
import pytest
import torch

from rpcloader.net.messages import Fingerprint
from rpcloader.trainer.scheduling.replica_check import real_difference
from rpcloader.usercode.loading.probe import fields_of

RNG = np.random.default_rng(0)
PHOTO = RNG.integers(1, 255, (3, 96, 96), np.uint8)
DARK = PHOTO // 6
OFF_BY_ONE = (RNG.random(PHOTO.shape) < 0.17).astype(np.uint8)
MASK = np.kron(RNG.integers(0, 3, (10, 10)), np.ones((100, 100), np.int64))
TOKENS = RNG.integers(0, 50_000, (4, 512))


def with_item(array, index, value):
    changed = array.copy()
    changed[index] = value
    return changed


def normalised(pixels, mean=0.45):
    return (pixels.astype(np.float32) / 255 - mean) / 0.225


ROUNDED = {
    "a float": (1.0, 1.00026),
    "floats in a list": ([1, 2.0, 0.0], [1, 2.0002, 1e-7]),
    "infinities": (np.array([np.inf, np.nan, 1.0]), np.array([np.inf, np.nan, 1.0001])),
    "bfloat16": (torch.tensor([1.0]).bfloat16(), torch.tensor([1.008]).bfloat16()),
    "resized bytes": (PHOTO, PHOTO + OFF_BY_ONE),
    "those, normalised": (normalised(PHOTO), normalised(PHOTO + OFF_BY_ONE)),
    "those of a dark photo": (DARK / 255, (DARK + OFF_BY_ONE) / 255),
    "a rotated mask": (MASK, with_item(MASK, (500, 500), (MASK[500, 500] + 1) % 3)),
}
DIFFERENT = {
    "a float": (1.0, 1.01),
    "a small float": (1e-6, 2e-6),
    "a label": (np.array([1, 2]), np.array([1, 3])),
    "text": ("cat", "Cat"),
    "bytes": (b"a", b"b"),
    "one token": (TOKENS, with_item(TOKENS, (3, 100), 7)),
    "short tokens": (TOKENS.astype(np.int16) // 4, TOKENS.astype(np.int16) // 4 + 24),
    "faint features": (np.full((20, 20), 5e-4), np.full((20, 20), 3e-5)),
    "a time": (1.7e9, 1.7e9 + 60),
    "not a number": (np.array([1.0, 2.0]), np.array([1.0, np.nan])),
    "a shape": (PHOTO, PHOTO[:, :-1]),
    "the channels' order": (PHOTO, PHOTO[::-1]),
    "another mean": (normalised(PHOTO), normalised(PHOTO, 0.485)),
    "a corner that is cut out": (PHOTO, with_item(PHOTO, np.s_[:, :16, :16], 0)),
    "a mask of bytes": (MASK.astype(np.uint8), np.minimum(MASK, 1).astype(np.uint8)),
    "a small object": (np.zeros_like(MASK), with_item(np.zeros_like(MASK), (7, 7), 1)),
    "a missing key": ({"a": 1, "b": 2}, {"a": 1}),
}


def difference(ours, theirs):
    fingerprints = (Fingerprint(1, {"0": fields_of(each, "sample")}) for each in (ours, theirs))
    return real_difference(*fingerprints, ignored_fields=())


@pytest.mark.parametrize("case", ROUNDED)
def test_rounding_is_no_difference(case):
    assert difference(*ROUNDED[case]) is None


@pytest.mark.parametrize("case", DIFFERENT)
def test_anything_else_is_one(case):
    assert difference(*DIFFERENT[case]) and difference(*DIFFERENT[case][::-1])
