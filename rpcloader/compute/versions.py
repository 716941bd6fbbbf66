"""Carries the layers' versions, by which a layer tells an old checkpoint and converts it.

torch keeps them beside a state dict's items, in an attribute that maps layers' names to records.
"""

import inspect
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import nn


def merge(whole: dict[str, Any], prefix: str, part: Mapping[str, Any]) -> None:
    whole.update({prefix + key: value for key, value in part.items()})
    for attribute, records in _tables(part).items():
        if (table := _tables(whole).get(attribute)) is not None:
            for name, record in records.items():
                table[prefix + name if name else prefix[:-1]] = record


def restore(items: dict[str, Any], prefix: str) -> dict[str, Any]:
    """`items`, with the versions under `prefix` in the state dict that is being loaded."""
    part = OrderedDict(items)
    for attribute, records in _tables(_being_loaded()).items():
        table = vars(part)[attribute] = {}
        for name, record in records.items():
            if f"{name}.".startswith(prefix):
                # torch notes assign=True there, which would take the weights from their optimizer.
                table[name[len(prefix) :]] = {**record, "assign_to_params_buffers": False}
    return part


def _tables(state: object) -> dict[str, Any]:
    attributes = getattr(state, "__dict__", {})
    return {name: value for name, value in attributes.items() if isinstance(value, dict)}


def _being_loaded() -> object:
    """torch gives a hook the record of its own module only, and not those of the layers in it."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not nn.Module.load_state_dict.__code__:
        frame = frame.f_back
    return frame.f_locals["state_dict"] if frame else None
