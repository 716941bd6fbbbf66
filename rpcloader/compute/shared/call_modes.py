"""What a local module would take from its caller: grad mode, autocast and the random generator."""

import contextlib
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import torch


class Modes(NamedTuple):
    """The caller's thread-local settings, to be applied around the call on the node."""

    gradients: bool
    inference: bool
    autocast: torch.dtype | None

    @classmethod
    def current(cls, *device_types: str) -> "Modes":
        """Reads this thread's modes. Autocast comes from the first device type that has it on."""
        inference = torch.is_inference_mode_enabled()
        autocast = next(filter(None, map(_autocast_dtype, device_types)), None)
        return cls(torch.is_grad_enabled() and not inference, inference, autocast)

    @contextlib.contextmanager
    def applied(self, device: torch.device) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if not self.gradients:
                stack.enter_context(torch.inference_mode() if self.inference else torch.no_grad())
            if self.autocast:
                stack.enter_context(torch.autocast(device.type, self.autocast))
            yield


def _autocast_dtype(device_type: str) -> torch.dtype | None:
    if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return None


def peek_seed() -> int:
    """Derives a forward's seed from the CPU generator, so activation checkpointing repeats it."""
    return zlib.crc32(torch.get_rng_state().numpy().data)


def spend_seed() -> None:
    torch.rand((), device="cpu")


class Seeded:
    """Seeds the generators for one forward, and notes whether it drew from them.

    Their states are restored afterwards. Otherwise an optimizer's noise would repeat with the seed.
    """

    def __init__(self, device: torch.device, seed: int) -> None:
        self.drew = False
        self._seed, self._device = seed, device
        backend = getattr(torch, device.type, None)
        self._backend = backend if hasattr(backend, "get_rng_state") else None

    def __enter__(self) -> "Seeded":
        self._before = self._states()
        torch.default_generator.manual_seed(self._seed)
        if self._backend:
            self._backend.manual_seed(self._seed)
        self._seeded = self._states()
        return self

    def __exit__(self, *_: object) -> None:
        self.drew = not all(map(torch.equal, self._seeded, self._states()))
        torch.set_rng_state(self._before[0])
        if self._backend:
            self._backend.set_rng_state(self._before[1], self._device)

    def _states(self) -> list[torch.Tensor]:
        on_device = [self._backend.get_rng_state(self._device)] if self._backend else []
        return [torch.get_rng_state(), *on_device]
