"""Takes the tensors out of any picklable structure, and puts others in their places.

Walking lists and dicts would miss a tensor inside an object, and its gradient with it.
"""

import io
import pickle
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

# These are left to payload.pickling, which knows how code travels and sends arrays unpickled.
_PASSED_ON = (type, types.FunctionType, types.ModuleType, np.ndarray)


class TensorTree(NamedTuple):
    pickled: bytes
    passed_on: list[object]


class _Splitter(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles everything but the tensors, which it lists."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.tensors: list[torch.Tensor] = []
        self.passed_on: list[object] = []
        self._places: dict[int, int] = {}

    def persistent_id(self, obj: object) -> int | None:
        """Tensors count up from 0, and the rest down from -1."""
        if isinstance(obj, PackedSequence):
            # torch needs batch_sizes on the CPU, and the listed tensors get moved to the device.
            self.passed_on.append(obj.batch_sizes)
            self._places[id(obj.batch_sizes)] = -len(self.passed_on)
        if isinstance(obj, torch.Tensor):
            if id(obj) not in self._places:
                self._places[id(obj)] = len(self.tensors)
                self.tensors.append(obj)
            return self._places[id(obj)]
        if isinstance(obj, _PASSED_ON):
            self.passed_on.append(obj)
            return -len(self.passed_on)
        return None


class _Joiner(pickle.Unpickler):
    def __init__(self, tree: TensorTree, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(tree.pickled))
        self._parts = [*tensors, *reversed(tree.passed_on)]

    def persistent_load(self, place: int) -> object:
        return self._parts[place]


def split(obj: object) -> tuple[TensorTree, list[torch.Tensor]]:
    """Takes the tensors out of `obj`. A tensor that occurs twice is listed once."""
    file = io.BytesIO()
    splitter = _Splitter(file)
    splitter.dump(obj)
    return TensorTree(file.getvalue(), splitter.passed_on), splitter.tensors


def join(tree: TensorTree, tensors: Sequence[torch.Tensor]) -> Any:
    return _Joiner(tree, tensors).load()
