"""Loads a few samples in a fork of the trainer, as torch's worker would. Nodes must match them.

A node only imitates the trainer. A fork has all that a node may have missed: patched and configured
libraries, globals that were not found, the trainer's packages and its files.
"""

import os
import sys
from collections.abc import Iterable
from types import ModuleType

import msgspec
import torch

from rpcloader.net.messages import Fingerprint
from rpcloader.net.pool_options import Env
from rpcloader.payload import steps
from rpcloader.payload.requests import Probe
from rpcloader.system.forks import ForkedCall
from rpcloader.usercode.capture.shared_state import SharedValues
from rpcloader.usercode.loading.dataset_host import DatasetHost
from rpcloader.usercode.loading.probe import fingerprint


class _InheritedHost(DatasetHost):
    """Loads from the trainer's own objects, which a fork has without any build step."""

    def __init__(self, serve: steps.Serve, modules: Iterable[str]) -> None:
        super().__init__()
        self.dataset, self.loader, self._modules = serve.dataset, serve, sorted(modules)

    def user_modules(self) -> list[ModuleType]:
        return [sys.modules[name] for name in self._modules if name in sys.modules]


class TrainerFork:
    """A fork of the trainer that starts to load the probe's samples as soon as it is made."""

    def __init__(
        self,
        serve: steps.Serve,
        modules: Iterable[str],
        env: Env,
        probe: Probe,
        shared: SharedValues,
    ) -> None:
        def answer() -> bytes:
            shared.make_private()
            if loguru := sys.modules.get("loguru"):
                loguru.logger.disable("")  # These samples must leave no lines in its files.
            os.environ.update({name: value for name, value in env if value is not None})
            torch.set_num_threads(1)
            # The caller may be inside a training step, whose modes no node has.
            with (
                torch.autocast("cpu", enabled=False),
                torch.inference_mode(False),
                torch.enable_grad(),
            ):
                torch.set_default_device(None)
                return msgspec.msgpack.encode(fingerprint(_InheritedHost(serve, modules), probe))

        self._call = ForkedCall(answer)

    def fingerprint(self, timeout_s: float) -> Fingerprint | None:
        """Returns None if the fork can load no sample, as when only the nodes have the files."""
        encoded = self._call.result(timeout_s)
        found = None if encoded is None else msgspec.msgpack.decode(encoded, type=Fingerprint)
        return found if found and found.has_loaded_any else None

    def close(self) -> None:
        self._call.close()
