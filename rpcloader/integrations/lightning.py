"""Keeps a loader's state in step with Lightning's fit loop, which it finds on the call stack.

Lightning has no public way to tell where that loop stands, so this module reads the loop's private
attributes. If one is missing, it warns, and the loader saves and resumes as in any other loop.
"""

import re
import sys
import traceback
import weakref
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch.utils.data import DataLoader, RandomSampler

from rpcloader.errors import warn_user
from rpcloader.integrations import lightning_counter
from rpcloader.trainer.epochs import checkpoint_format, rng_states
from rpcloader.trainer.epochs.checkpoint_format import State
from rpcloader.trainer.epochs.sampling import Loader, samplers_of
from rpcloader.trainer.remote_loader import training_loops
from rpcloader.trainer.remote_loader.progress import LoaderProgress
from rpcloader.trainer.remote_loader.training_loops import StartEpoch


def install(_: ModuleType) -> None:
    training_loops.registered["lightning"] = sys.modules[__name__]


def _calling_fit_loop() -> tuple[Any, str]:
    """Returns the fit loop on the call stack or None, and the name of its running method."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__") or ""
        if module.endswith(".loops.fit_loop") and "self" in frame.f_locals:
            return frame.f_locals["self"], frame.f_code.co_name
    return None, ""


def _warn_unsupported(error: Exception) -> None:
    warn_user(
        f"rpcloader does not know this version of Lightning's fit loop ({error}). A run that "
        "resumes from its checkpoints may repeat or skip batches. Use Lightning 2.6."
    )


def _warn_if_too_old(loop: Any) -> None:
    """Lightning before 2.5 has the same private names, but restarts an epoch at other moments."""
    package = sys.modules.get(type(loop).__module__.partition(".")[0])
    version = getattr(package, "__version__", "")
    numbers = re.match(r"(\d+)\.(\d+)", version)
    if numbers and tuple(map(int, numbers.groups())) < (2, 5) and loop not in _warned_of_age:
        _warned_of_age.add(loop)
        warn_user(
            f"with Lightning {version}, a run that resumes from a checkpoint may repeat batches or "
            "change their order. For an exact resume, upgrade to Lightning 2.5 or later."
        )


def save(loader: Loader, progress: LoaderProgress) -> State | None:
    loop, method = _calling_fit_loop()
    if method != "on_save_checkpoint" or progress.resume:
        return None
    try:
        batches = loop.epoch_loop.batch_progress
        # Lightning reads one batch ahead of a loader with no length, and redoes an unfinished step.
        read_ahead = bool(getattr(loop._data_fetcher, "batches", None))
        in_step = batches.current.ready > batches.current.processed
        untrained = read_ahead or in_step
        epoch_is_over = batches.is_last_batch and not untrained
        validation = _validation_loaders(loop)
        skipped = sum(map(_seeds_drawn_by, validation)) if _is_about_to_validate(loop) else 0
    except (AttributeError, TypeError) as error:
        _warn_unsupported(error)
        return None
    saved = progress.save(loader, before_last_batch=untrained)
    if read_ahead and in_step:
        saved["refusal"] = (
            "it is from the middle of a step, on a loader with no length, so a resumed run would "
            "skip that step's batch. Use a checkpoint that was saved when a step had ended."
        )
        warn_user(f"this checkpoint can't be resumed from: {saved['refusal']}")
    # A resumed run skips the validation that is due, so count its draws from the generator now.
    states = saved["generators"]
    states["torch"] = rng_states.after_seed_draws(states["torch"], skipped)
    saved["last_step"] = None  # The loop itself shows in which epoch it resumes.
    saved["persistent_validation"] = any(map(_keeps_its_seed, validation))
    return checkpoint_format.end_epoch(saved) if epoch_is_over else saved


def _validation_loaders(loop: Any) -> list[Any]:
    combined = loop.epoch_loop.val_loop._combined_loader
    # Before the first validation its loaders may not exist yet. Assume a single plain loader.
    return [DataLoader([])] if combined is None else list(combined.flattened)  # type: ignore[arg-type]


def _is_about_to_validate(loop: Any) -> bool:
    steps = loop.epoch_loop.batch_progress.total
    at_batch_end = steps.completed < steps.processed and loop._data_fetcher is not None
    return bool(at_batch_end and loop.epoch_loop._should_check_val_fx(loop._data_fetcher))


def _keeps_its_seed(loader: object) -> bool:
    return isinstance(loader, DataLoader) and loader.persistent_workers and not loader.generator


def _seeds_drawn_by(loader: object) -> int:
    """Returns how many seeds one pass of the loader draws from torch's global generator."""
    if not isinstance(loader, DataLoader):
        return 0
    shuffles = isinstance(loader.sampler, RandomSampler) and not loader.sampler.generator
    return shuffles + (not loader.generator and not loader.persistent_workers)


def resume(loader: Loader, progress: LoaderProgress, start: StartEpoch) -> Iterator[Any] | None:
    """Returns the iterator for a resuming fit loop, or None to start an epoch as usual."""
    loop, method = _calling_fit_loop()
    if loop is None:
        return None
    try:
        loaders = list(loop._combined_loader.flattened) if loop._combined_loader is not None else []
        if not any(loader is known for known in loaders):
            return None
        if not _is_running(loop):
            loop.on_load_checkpoint = partial(_load_and_set_up_again, loop)
        restarting = loop.restarting
        left_out = None if restarting else _take_state(loop, loader, loaders)
        batches = loop.epoch_loop.batch_progress
        emptied = False
        if restarting and progress.resume and method == "setup_data":
            emptied = lightning_counter.align(loop, loader, progress.resume)
        # From a checkpoint after an epoch's last step, Lightning comes back to close that epoch.
        last_step = batches.total.processed if emptied else batches.total.ready
        closing = batches.is_last_batch and batches.total.completed == last_step
        epochs = loop.epoch_progress.total
        renumbered = restarting and epochs.processed == epochs.ready
        checks_sanity = not restarting and loop.trainer.num_sanity_val_steps
    except (AttributeError, TypeError) as error:
        if getattr(getattr(loop, "trainer", None), "ckpt_path", True):
            _warn_unsupported(error)
        return None
    if left_out or progress.resume:
        _warn_if_too_old(loop)
    if left_out:
        _load_for_next_epoch(loader, progress, left_out)
    pending = progress.resume
    if pending is None or method != "setup_data":
        return None
    if renumbered and samplers_of(loader).epochal is not None:
        warn_user(
            "with max_steps, Lightning skips an epoch number when it resumes from an epoch's end, "
            "so the sampler's later epochs get other orders than in the unbroken run. For the "
            "same orders, resume from a checkpoint of ModelCheckpoint(every_n_train_steps=...)."
        )
    # In a sanity check, the validation loader draws its seed without moving the global generator.
    if pending.state.get("persistent_validation") and not (checks_sanity or loader.generator):
        warn_user(
            "a validation loader with persistent_workers=True draws a seed from torch's global "
            "generator after a resume, so later epochs may get other shuffles and augmentations "
            "than in the unbroken run. Give that loader a `generator`."
        )
    if restarting and closing and not checkpoint_format.is_mid_epoch(pending.state):
        pending.restore_generators(loader)
        return iter(())

    def start_late() -> Iterator[Any]:
        # When max_steps ends an epoch early, Lightning gives the rest of it the next epoch number.
        if progress.resume:
            progress.resume.announce_epoch(loader)
        return start()

    return _LateStart(start_late, _waiting.setdefault(loop, []), restarting)


def _is_running(loop: Any) -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(f.f_code.co_name == "run" and f.f_locals.get("self") is loop for f in frames)


def _load_and_set_up_again(loop: Any, checkpoint: dict[str, Any]) -> None:
    """Loads the checkpoint, and has Lightning set up loaders again that it has set up already.

    `estimated_stepping_batches` sets them up early. Lightning gives a loader its state only during
    set-up, so the epoch would start over.
    """
    type(loop).on_load_checkpoint(loop, checkpoint)
    if not _is_running(loop):
        loop._combined_loader = None


def _take_state(loop: Any, loader: Loader, loaders: list[Any]) -> dict[str, Any] | None:
    """Takes the loader's state from an epoch-end checkpoint, which Lightning would not load."""
    states = list(loop._combined_loader_states_to_load)
    stateful = [x for x in loaders if hasattr(x, "state_dict") and hasattr(x, "load_state_dict")]
    places = [place for place, known in enumerate(stateful) if known is loader]
    if not any(states) or not places:
        return None
    if len(states) != len(stateful):
        _warn_starts_afresh(f"it has {len(states)} loaders' states, for {len(stateful)} loaders.")
        loop._combined_loader_states_to_load = []
        return None
    taken: dict[str, Any] = states[places[0]]
    states[places[0]] = {}
    loop._combined_loader_states_to_load = states
    return taken


def _load_for_next_epoch(loader: Loader, progress: LoaderProgress, saved: dict[str, Any]) -> None:
    try:
        state = checkpoint_format.unpack(saved, *samplers_of(loader).rank())
        progress.load(loader, checkpoint_format.end_epoch(state))
    except ValueError as error:
        # Lightning lets a run change its loaders between epochs, so this is not an error.
        _warn_starts_afresh(str(error))
    else:
        assert progress.resume
        progress.resume.restore_generators(loader)


def _warn_starts_afresh(reason: str) -> None:
    warn_user(
        "the checkpoint is not for this loader, which starts from its first epoch and may repeat "
        f"that epoch's order and augmentations: {reason}"
    )


class _LateStart(Iterator[Any]):
    """Starts the epoch at its first read.

    On a resume Lightning calls iter() early: before set_epoch and the epoch's hooks, and before
    it starts a validation that it then drops. The unbroken run called iter() after those.
    """

    def __init__(
        self, start: StartEpoch, group: "list[weakref.ref[_LateStart]]", restarting: bool
    ) -> None:
        self._start, self._group, self._restarting = start, group, restarting
        self._iterator: Iterator[Any] | None = None
        self._after_early_read: torch.Tensor | None = None
        group.append(weakref.ref(self))

    def __next__(self) -> Any:
        # Combined loaders all start, in their order, before any of them is read.
        while self._group:
            if member := self._group[0]():
                member._iterator = member._start()
            del self._group[0]
        assert self._iterator is not None
        if self._after_early_read is not None:
            torch.set_rng_state(self._after_early_read)  # Undoes the dropped validation's draw.
            self._after_early_read = None
        batch = next(self._iterator)
        if self._restarting and _calling_fit_loop()[1] == "setup_data":
            self._after_early_read = torch.get_rng_state()
        self._restarting = False
        return batch


# For each fit loop, the iterators that have not started their epochs yet.
_waiting: weakref.WeakKeyDictionary[Any, list[weakref.ref[_LateStart]]] = (
    weakref.WeakKeyDictionary()
)


# The fit loops that have had the warning about an old Lightning.
_warned_of_age: weakref.WeakSet[Any] = weakref.WeakSet()
