"""Joins a library's subclass of DataLoader with RemoteDataLoader, as if that were its base."""

import functools
from typing import Any

from torch.utils.data import DataLoader

from rpcloader.integrations import unserved
from rpcloader.torch_compat import torch_internals
from rpcloader.trainer.remote_loader.core import LoaderCore
from rpcloader.trainer.remote_loader.loader import RemoteDataLoader, options_of


def with_class_of(loader: DataLoader[Any], remote: RemoteDataLoader[Any]) -> RemoteDataLoader[Any]:
    """Returns a loader like `remote` that also has the class and the attributes of `loader`."""
    unserved.watch()
    options = options_of(remote)._asdict()
    kind = vars(type(loader)).get("_library_class", type(loader))
    is_ours = isinstance(loader, RemoteDataLoader)
    taken = [name for name in options if not is_ours and hasattr(loader, name)]
    hidden = [*taken, *getattr(loader, "_hidden_options", ())]
    joined = _new_joined(kind, options, hidden)
    own = {name: value for name, value in vars(remote).items() if name not in hidden}
    vars(joined).update(vars(loader) | own)
    if "_initial_iter_for_state_dict" in vars(joined):
        # torchdata would wait to use the old loader's iterator, which the new one doesn't have.
        vars(joined)["_initial_iter_for_state_dict"] = False
    # An iterator that the subclass's constructor started would go on loading on this machine.
    for name, value in list(vars(joined).items()):
        if torch_internals.is_torch_iterator(value):
            vars(joined)[name] = torch_internals.new_iterator(joined)
    return joined


def _new_joined(kind: Any, options: dict[str, Any], hidden: list[str]) -> RemoteDataLoader[Any]:
    """Returns an empty instance of a new subclass of `kind`.

    The class holds the options, so that they survive a framework's call of `type(loader)(...)`.
    `hidden` names the options whose attributes `kind` uses for something else.
    """

    class WithOptions(RemoteDataLoader[Any]):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            # The subclass may have set a hidden attribute before it called this constructor.
            theirs = {name: vars(self)[name] for name in hidden if name in vars(self)}
            super().__init__(*args, **options | kwargs)
            vars(self).update(theirs)

    @functools.wraps(kind.__init__)
    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        kind.__init__(self, *args, **kwargs)
        if "_core" not in vars(self):  # torchdata's class never calls its base's constructor.
            self._core = LoaderCore(self.dataset, self.collate_fn)
        vars(self).update({name: options[name] for name in options if name not in hidden})

    def reduce(self: Any, _protocol: int) -> tuple[Any, ...]:
        return _new_joined, (kind, options, hidden), self.__getstate__()

    members = {
        "__init__": construct,
        "__module__": kind.__module__,
        "__reduce_ex__": reduce,
        "_library_class": kind,
        "_hidden_options": {name: options[name] for name in hidden},
    }
    bases = (kind,) if issubclass(kind, RemoteDataLoader) else (kind, WithOptions)
    joined: RemoteDataLoader[Any] = object.__new__(type(kind)(kind.__name__, bases, members))
    return joined
