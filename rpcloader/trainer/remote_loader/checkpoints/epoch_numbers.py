"""Reads what the training loop gave to set_epoch, which shows in which epoch it has resumed."""

from typing import Any

from rpcloader.errors import warn_user
from rpcloader.introspection.object_graph import attributes_of
from rpcloader.trainer.client.building import Handle
from rpcloader.trainer.epochs.sampling import Samplers, is_epochal
from rpcloader.trainer.remote_dataset.handle import backend_of


class EpochNumbers:
    """Compares the numbers that the loop announces with those in a saved state."""

    def __init__(self) -> None:
        # A RemoteDataset's latest call of set_epoch, as it was when the last epoch started.
        self._earlier_call: tuple[str, int] | None = None

    def take(self, samplers: Samplers, dataset: object) -> dict[str, Any]:
        """Returns the starting epoch's numbers, under "sampler" and "dataset"."""
        numbers = self._current(samplers, dataset)
        if isinstance(dataset, Handle):
            self._earlier_call = backend_of(dataset).epoch_call
        return numbers

    def _current(self, samplers: Samplers, dataset: object) -> dict[str, Any]:
        holders = _holders(samplers, dataset).items()
        numbers: dict[str, Any] = {name: int(h.epoch) for name, h in holders if h.epoch >= 0}
        call = backend_of(dataset).epoch_call if isinstance(dataset, Handle) else None
        if call and call != self._earlier_call:
            numbers["dataset"] = call[0]  # Reading the number itself would wait for a node.
        return numbers

    @staticmethod
    def watch(saved: dict[str, Any], samplers: Samplers, dataset: object) -> None:
        """Lets a later set_epoch(0) be told from the default of 0, by setting `epoch` to False.

        False equals 0, so the sampler works as before, and the call visibly replaces it. That call
        changes nothing else, so it can't be noticed without a mark. Only a state from the last step
        of epoch 0 needs one, and `unwatch` removes it at the next `iter()`.
        """
        for name, holder in _holders(samplers, dataset).items():
            if saved.get(name) == 0 and attributes_of(holder).get("epoch") == 0:
                holder.epoch = False

    @staticmethod
    def unwatch(samplers: Samplers, dataset: object) -> set[str]:
        """Undoes `watch`, and names the holders whose set_epoch has not been called since."""
        holders = _holders(samplers, dataset)
        silent = {name for name, holder in holders.items() if holder.epoch is False}
        for name in silent:
            holders[name].epoch = 0
        return silent

    def repeat(self, saved: dict[str, Any], samplers: Samplers, dataset: object) -> bool:
        """Whether the loop has announced the saved numbers again."""
        silent = self.unwatch(samplers, dataset)
        numbers = self._current(samplers, dataset)
        if not saved or any(numbers.get(name) != number for name, number in saved.items()):
            return False
        holders = _holders(samplers, dataset)
        heard = saved.keys() - silent
        if any(saved[name] or "epoch" in attributes_of(holders[name]) for name in heard):
            return True
        warn_user(
            "the loaded state is from the last step of epoch 0, and nothing shows whether the loop "
            "has resumed in that epoch or the next. "
            + ("This pass is the empty rest of epoch 0. " if heard else "This pass is the next. ")
            + "To go on with epoch 1, call set_epoch(1) after load_state_dict()."
        )
        return bool(heard)


def _holders(samplers: Samplers, dataset: object) -> dict[str, Any]:
    holders = {} if samplers.epochal is None else {"sampler": samplers.epochal}
    if not isinstance(dataset, Handle) and is_epochal(dataset):
        holders["dataset"] = dataset
    return holders
