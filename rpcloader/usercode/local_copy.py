"""Unpickles requests in the trainer itself, as a node would and without touching the originals."""

import io
import types
from collections.abc import Callable
from typing import Any

import torch

from rpcloader import stored_names
from rpcloader.payload import pickling
from rpcloader.payload.comparison.outline import Outline
from rpcloader.payload.long_lists import RequestUnpickler
from rpcloader.payload.pickling import Payload
from rpcloader.payload.shared_memory import SharedCopies
from rpcloader.payload.variables import NoValue, SentVariable


class LocalCopy:
    """One inline worker's own copies of the classes and globals that travel by value."""

    def __init__(self) -> None:
        # The modules that a node would have imported to unpickle the same requests.
        self.modules_named: set[str] = set()
        self.shared_copies = SharedCopies()
        self._classes: dict[str, type] = {}
        self._namespaces: dict[str, types.ModuleType] = {}

    def unpack(self, request: Payload) -> Any:
        return self._unpack(request.head, [buffer.data for buffer in request.buffers])

    def assign(self, variable: SentVariable) -> None:
        """Assigns a variable of code by value. Those of modules and libraries are the trainer's."""
        for where in variable.places:
            roots: Any = {"globals": self._namespaces, "class": self._classes}.get(where.kind, {})
            if (holder := where.holder_in(roots.get(where.owner))) is not None:
                value = self._unpack(variable.head, variable.buffers)
                if not isinstance(value, NoValue | Outline):
                    setattr(holder, where.name, value)

    def give_original_class(self, error: BaseException) -> None:
        """Gives an error the script's own class, so that the script's `except` catches it."""
        if type(error) in self._classes.values():
            error.__class__ = pickling.classes_by_token()[pickling.token_of(type(error))]

    def _unpack(self, head: bytes, data: list[Any]) -> Any:
        if head.startswith(pickling.SEEDED_BATCH):
            seeds, head = pickling.split_seeds(head)
            return self._unpack(head, data)._replace(seeds=seeds)
        if head.startswith(pickling.INDEX_BATCH):
            return pickling.unpack_request(head, ())
        own: dict[str, Any] = {
            "class_by_value": self._class,
            "shared_globals": self._globals,
            "receive_copy": self.shared_copies.receive,
        }

        def find(name: str) -> Any:
            return own.get(name) or stored_names.find(name)

        own |= {"find": find, "call": lambda name, *arguments: find(name)(*arguments)}
        modules_named = self.modules_named

        class Unpickler(RequestUnpickler):
            def find_class(self, module: str, name: str) -> Any:
                modules_named.add(module)
                is_replaced = module.startswith("rpcloader.") and name in own
                return own[name] if is_replaced else super().find_class(module, name)

        buffers = [torch.from_numpy(each.copy()) for each in data]
        return Unpickler(io.BytesIO(head), buffers=buffers).load()

    def _class(self, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
        *rest, token, extra = arguments
        if token not in self._classes:
            self._classes[token] = make(*rest, None, extra)
            pickling.register_copy(token, self._classes[token])
        return self._classes[token]

    def _globals(self, module: str, names: dict[str, object]) -> dict[str, object]:
        namespace = vars(self._namespaces.setdefault(module, types.ModuleType(module)))
        namespace.update(names)
        return namespace
