"""The node's half of an optimizer."""

import queue
import threading
from typing import Any

import torch

GroupOptions = dict[str, Any]


class _Abandoned(BaseException):
    """Unwinds a step whose closure raised on the trainer."""


class Stepper:
    """Steps one optimizer, with or without a closure.

    A closure runs on the trainer, whose forwards and backwards come back here as requests. So a
    step with a closure gets a thread, which waits meanwhile. Only one thread runs at a time.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, device: torch.device) -> None:
        self.optimizer = optimizer
        self._device = device
        self._thread: threading.Thread | None = None
        self._losses: queue.SimpleQueue[object] = queue.SimpleQueue()
        # The step's thread puts True here when it wants a loss, and False when it has ended.
        self._pauses: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._error: BaseException | None = None

    def options(self) -> list[GroupOptions]:
        return [options_of(group) for group in self.optimizer.param_groups]

    def set_options(self, groups: list[GroupOptions]) -> None:
        for group, options in zip(self.optimizer.param_groups, groups, strict=True):
            for name, value in options.items():
                present = group.get(name)
                if isinstance(value, torch.Tensor) and isinstance(present, torch.Tensor):
                    value = value.to(present.device)
                group[name] = value

    def begin(self) -> bool:
        """Starts a step with a closure. Like `resume`, this returns whether it wants a loss."""
        self._thread = threading.Thread(target=self._step, name="rpcloader-step", daemon=True)
        self._thread.start()
        return self._await_pause()

    def resume(self, loss: object) -> bool:
        self._losses.put(loss.to(self._device) if isinstance(loss, torch.Tensor) else loss)
        return self._await_pause()

    def abandon(self) -> None:
        while self._thread:
            self.resume(_Abandoned())

    def _await_pause(self) -> bool:
        if self._pauses.get():
            return True
        assert self._thread
        self._thread.join()
        self._thread, error, self._error = None, self._error, None
        if error and not isinstance(error, _Abandoned):
            raise error
        return False

    def _step(self) -> None:
        try:
            if self._device.type == "cuda" and self._device.index is not None:
                torch.cuda.set_device(self._device)  # A new thread starts on the first GPU.
            self.optimizer.step(self._closure)
        except BaseException as error:
            self._error = error
        self._pauses.put(False)

    def _closure(self) -> Any:
        self._pauses.put(True)
        loss = self._losses.get()
        if isinstance(loss, _Abandoned):
            raise loss
        return loss


def options_of(group: dict[str, Any]) -> GroupOptions:
    return {name: value for name, value in group.items() if name != "params"}
