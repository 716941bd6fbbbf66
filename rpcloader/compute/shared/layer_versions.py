"""Carries the layers' versions, by which a layer tells an old checkpoint and converts it."""

import inspect
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import nn

from rpcloader.torch_compat.torch_internals import layer_records, set_layer_records


def merge(whole: dict[str, Any], prefix: str, part: Mapping[str, Any]) -> None:
    whole.update({prefix + key: value for key, value in part.items()})
    if (table := layer_records(whole)) is not None:
        for name, record in (layer_records(part) or {}).items():
            table[prefix + name if name else prefix[:-1]] = record


def restore(items: dict[str, Any], prefix: str) -> dict[str, Any]:
    """`items`, with the versions under `prefix` in the state dict that is being loaded."""
    part = OrderedDict(items)
    if (records := layer_records(_being_loaded())) is not None:
        ours = {
            # torch notes assign=True there, which would take the weights from their optimizer.
            name[len(prefix) :]: {**record, "assign_to_params_buffers": False}
            for name, record in records.items()
            if f"{name}.".startswith(prefix)
        }
        set_layer_records(part, ours)
    return part


def _being_loaded() -> object:
    """torch gives a hook the record of its own module only, and not those of the layers in it."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not nn.Module.load_state_dict.__code__:
        frame = frame.f_back
    return frame.f_locals["state_dict"] if frame else None
