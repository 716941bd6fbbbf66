"""Times the parts of the user's pipeline while one request is answered, for `loader.profile()`.

The parts are those that a user would name: a dataset's methods and the functions that these call,
each transform, each function of the user's own, collating and coding. The time in any other call
counts for the part that made it.
"""

import os
import sys
import time
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch
from torch.utils.data import Dataset

from rpcloader.introspection.functions import SCRIPT_NAMES
from rpcloader.introspection.ownership import is_in_base_package
from rpcloader.net.messages import PartCost, Span, Stage, Trace
from rpcloader.payload.pickling import pack_result
from rpcloader.usercode.loading.dataset_host import DatasetHost

_MAX_SPANS = 20_000
_DATASET_METHODS = ("__getitem__", "__getitems__", "__iter__", "__next__")
_TRANSFORM_METHODS = ("__call__", "forward")
_OWN_STAGES: dict[CodeType, tuple[Stage, str]] = {
    DatasetHost.collate.__code__: ("collating", "collate_fn"),
    pack_result.__code__: ("coding", "pickling"),
}


@dataclass
class _TracedCall:
    """A part that is running. Its own time leaves out that of the parts inside it."""

    frame: FrameType | None
    stage: Stage
    name: str
    owner: object
    started_at: float
    own_s: float = 0.0
    own_cpu_s: float = 0.0


class Tracer:
    """Times the parts of a pipeline while a batch is made.

    A context manager, whose Trace is complete once it has been left.
    """

    def __init__(self, host: DatasetHost) -> None:
        self._users = {*SCRIPT_NAMES, *(module.__name__ for module in host.user_modules())}
        self._trace = Trace(os.getpid())
        self._costs: dict[tuple[Stage, str], PartCost] = {}

    def __enter__(self) -> Trace:
        self._at, self._cpu_at = time.time(), time.thread_time()
        self._calls = [_TracedCall(None, "other", "seeding and the like", None, self._at)]
        self._replaced = sys.getprofile()
        sys.setprofile(self._hear)
        return self._trace

    def __exit__(self, *_: object) -> None:
        sys.setprofile(self._replaced)
        while self._calls:
            self._leave()
        self._trace.costs = list(self._costs.values())

    def _hear(self, frame: FrameType, event: str, _: object) -> None:
        if event == "return" and frame is self._calls[-1].frame:
            self._leave()
        elif event == "call" and (part := self._part_in(frame, self._calls[-1])):
            self._charge()
            self._calls.append(_TracedCall(frame, *part, self._at))

    def _part_in(self, frame: FrameType, outer: _TracedCall) -> tuple[Stage, str, object] | None:
        code, module = frame.f_code, frame.f_globals.get("__name__") or ""
        if code in _OWN_STAGES and outer.frame is None:
            return *_OWN_STAGES[code], None
        if outer.stage == "coding":
            return None
        name, stage = code.co_name, "reading" if outer.stage == "other" else outer.stage
        if module.startswith("rpcloader.fast.") and name in frame.f_globals.get("PROFILED_AS", ()):
            return stage, frame.f_globals["PROFILED_AS"][name], None
        if name in _TRANSFORM_METHODS or name in _DATASET_METHODS:
            owner = _first_argument(frame)
            kind = type(owner)
            if owner is outer.owner:
                return None  # The same part goes on, as when __call__ calls forward.
            is_plumbing = is_in_base_package(str(kind.__module__))
            # The outermost part may be a dataset without a base class, or a stream's iterator.
            is_dataset = issubclass(kind, Dataset) or (outer.frame is None and not is_plumbing)
            if name in _DATASET_METHODS and is_dataset:
                return stage, f"{kind.__name__}.{name}", owner
            if name in _TRANSFORM_METHODS and (
                issubclass(kind, torch.nn.Module) or not is_plumbing
            ):
                return "transform" if stage == "reading" else stage, kind.__name__, owner
        elif name == "<lambda>" and module in self._users:
            return stage, f"lambda at {os.path.basename(code.co_filename)}:{frame.f_lineno}", None
        elif not name.startswith(("<", "__")):
            is_a_datasets_call = frame.f_back is outer.frame and isinstance(outer.owner, Dataset)
            is_plumbing = is_in_base_package(module)
            if module in self._users or (is_a_datasets_call and not is_plumbing):
                return stage, name, None
        return None

    def _charge(self) -> None:
        now, cpu_now, call = time.time(), time.thread_time(), self._calls[-1]
        call.own_s += now - self._at
        call.own_cpu_s += cpu_now - self._cpu_at
        self._at, self._cpu_at = now, cpu_now

    def _leave(self) -> None:
        self._charge()
        call = self._calls.pop()
        cost = self._costs.setdefault((call.stage, call.name), PartCost(call.stage, call.name))
        cost.calls += 1
        cost.running_s += min(call.own_s, call.own_cpu_s)
        cost.waiting_s += max(0.0, call.own_s - call.own_cpu_s)
        if call.frame is None:
            self._trace.started_at, self._trace.ended_at = call.started_at, self._at
        elif len(self._trace.spans) < _MAX_SPANS:
            self._trace.spans.append(Span(call.stage, call.name, call.started_at, self._at))


def _first_argument(frame: FrameType) -> Any:
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
