"""Puts the trainer's generators and samplers back to where a loaded state has them."""

from rpcloader.errors import warn_user
from rpcloader.trainer.epochs import rng_states
from rpcloader.trainer.epochs.checkpoint_format import State, is_mid_epoch
from rpcloader.trainer.epochs.epoch_indices import EpochIndices
from rpcloader.trainer.epochs.sampling import Loader, Samplers, samplers_of
from rpcloader.trainer.remote_loader.checkpoints import redeal
from rpcloader.trainer.remote_loader.checkpoints.epoch_numbers import EpochNumbers
from rpcloader.trainer.remote_loader.checkpoints.fitting import shape_of


class PendingResume:
    """Holds a state from `load_state_dict` until the first read of the resumed epoch.

    The state is kept that long so that an `iter()` which is never used doesn't lose it.
    """

    # How often, over all loaders, a loaded state has set the global generator or been read from.
    # Only the first of a checkpoint's loaders may set that generator. A second would wind it back.
    _global_restores = 0

    def __init__(
        self, state: State, generators_run_on: bool = False, sampler_epoch: int | None = 0
    ) -> None:
        """`sampler_epoch` is the sampler's own number as the state is loaded."""
        self.state, self._sampler_epoch = state, sampler_epoch
        # Whether the generators have been set from the state already, and have been used since.
        self.generators_run_on = generators_run_on
        self._restores_seen = PendingResume._global_restores

    def current_state(self, loader: Loader) -> State:
        if self.generators_run_on:
            now, state = samplers_of(loader).generators, self.state
            state["generators"] = rng_states.only(now.states(), set(state["generators"]))
            state["seeds"] = now.initial_seeds()
        return self.state

    def reopens_finished_epoch(self, loader: Loader, numbers: EpochNumbers) -> bool:
        """Whether the loop has resumed in the epoch at whose last step the state was saved."""
        state = self.state
        if state["last_step"] is None:
            return False
        samplers = samplers_of(loader)
        if numbers.repeat(state["last_step"], samplers, loader.dataset):
            return True
        if samplers.generators.rewound(state["seeds"], state["generators"]):
            warn_user(
                "the loaded state is from an epoch's last step, and a generator has been given "
                "that epoch's seed again, so its batches may repeat. Resume the loop at the next "
                "epoch."
            )
        return False

    def announce_epoch(self, loader: Loader) -> None:
        """Gives the sampler the number of the epoch that the state is from."""
        if self.state["draws"]:
            samplers_of(loader).announce_epoch(self.state["draws"]["sampler_epoch"])

    def restore_generators(self, loader: Loader) -> None:
        """Sets the generators now, as the saved run drew from them before its next epoch."""
        self._set_generators(self.current_state(loader), samplers_of(loader), set())
        self.note_use()
        self.state["last_step"], self.generators_run_on = None, True

    def restore(self, loader: Loader, samplers: Samplers) -> State:
        """Sets the generators and samplers for a starting epoch, and returns its state."""
        state, reseeded = self.current_state(loader), set()
        if not is_mid_epoch(state):
            # A loop that seeds each epoch has done so since the load, and that seed must stay.
            reseeded = samplers.generators.reseeded(state["seeds"])
        self._set_generators(state, samplers, reseeded)
        if state["abandoned"]:
            EpochIndices(samplers).replay_abandoned(state["abandoned"])
        # An epoch number other than 0 was set by the loop, and wins over the saved one. The
        # exception is the number that a sampler which counts its own epochs started with.
        wanted = samplers.epoch
        if state["own_epoch"] is not None and wanted in (0, self._sampler_epoch):
            wanted = state["own_epoch"]
        if state["samplers"]:
            samplers.load(state["samplers"])
            is_dealt_alike = state["dealer"] in (None, redeal.describe(loader))
            if state["shape"] != shape_of(loader, samplers) or not is_dealt_alike:
                samplers.finish_old_pass(state["samplers"])
        if (wanted or state["own_epoch"] == 0) and samplers.epoch not in (None, wanted):
            samplers.epochal.set_epoch(wanted)
        return state

    @staticmethod
    def note_use() -> None:
        PendingResume._global_restores += 1

    def _set_generators(self, state: State, samplers: Samplers, but: set[str]) -> None:
        names = set(state["generators"]) - but
        if self.generators_run_on or self._restores_seen == PendingResume._global_restores:
            self.note_use()
            self._restores_seen = PendingResume._global_restores
        else:
            names &= samplers.generators.own_names
        samplers.generators.set_states(rng_states.only(state["generators"], names))
        self.generators_run_on = False
