"""Deals the rest of a saved epoch out again, for another world size or batch size.

`rest_of` works out the Deal that the saved run was following, and proves it against the state's
checksum. It then starts a new Deal of the same order where the old one stopped. Every rank does so
from the same state, so all ranks agree, or all refuse, without communicating.
"""

import copy
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import islice
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
)

from rpcloader.torch_compat.lengths import length_of
from rpcloader.trainer.epochs import rng_states
from rpcloader.trainer.epochs.checkpoint_format import Dealer, Draws, State
from rpcloader.trainer.epochs.dealing import Deal, Shuffle
from rpcloader.trainer.epochs.epoch_indices import checksum_of
from rpcloader.trainer.epochs.sampling import Loader, Samplers, whole_number, with_numpy


class CannotDealError(Exception):
    """The epoch can't be dealt out again. The message is the reason, to go into a sentence."""


def describe(loader: Loader) -> Dealer:
    """Returns what a state must record for the loader's epoch to be dealt out again."""
    try:
        sampler = _sampler_of(loader)
        deal, shuffle = _own_deal(loader, sampler), _shuffle_options(sampler)
    except CannotDealError as error:
        return {"in_order": loader.in_order, "obstacle": str(error)}
    return {
        "in_order": loader.in_order,
        "length": deal.length,
        "rank": deal.rank,
        "replicas": deal.replicas,
        "drops_samples": deal.drops_samples,
        **shuffle,
    }


def check_same_order(draws: Draws, loader: Loader, samplers: Samplers, is_own_state: bool) -> None:
    """Raises if a DistributedSampler's order has changed in a way that no checksum would show."""
    if "shuffle" not in draws["dealer"] or "shuffle" not in describe(loader):
        return
    sampler = _sampler_of(loader)
    if is_own_state and (draws["samplers"] is None or samplers.stateful != [sampler]):
        return
    if is_own_state and not _shuffle_options(sampler).items() <= draws["dealer"].items():
        assert draws["samplers"]
        sampler = copy.copy(sampler)
        sampler.load_state_dict(with_numpy(draws["samplers"][0]))  # The state may hold the seed.
    try:
        _compare_order(draws["dealer"], sampler, _own_deal(loader, sampler))
    except CannotDealError:
        # A subclass's set_epoch may choose the seed or the samples.
        before, twin = samplers.generators.states(), copy.copy(sampler)
        twin.set_epoch(draws["sampler_epoch"] or 0)
        samplers.generators.set_states(before)
        _compare_order(draws["dealer"], twin, _own_deal(loader, twin))


def _compare_order(dealer: Dealer, sampler: Any, ours: Deal) -> None:
    for name, value in {"length": ours.length, **_shuffle_options(sampler)}.items():
        if dealer.get(name, value) != value:
            raise CannotDealError(
                f"the sampler's {name} was {dealer.get(name)!r}, and here it is {value!r}"
            )


def batches_left(draws: Draws) -> int:
    """Counts the batches that are still to come in an epoch that has been dealt out again."""
    assert draws["deal"]
    return int(Deal(**draws["deal"]).end - draws["delivered"] - len(draws["ahead"]))


def rest_of(state: State, loader: Loader, samplers: Samplers, rank: int, world_size: int) -> Draws:
    """Returns the draws of this rank's part of what is left. Raises CannotDealError."""
    if state["draws"] is None:
        raise CannotDealError("an iterable dataset decides what its streams hold")
    draws, dealer = state["draws"], state["draws"]["dealer"]
    if draws["seeding"] == "worker":
        raise CannotDealError("its batches depend on the workers that made the earlier ones")
    sampler = _sampler_of(loader)
    ours = _own_deal(loader, sampler)
    _check_subclass(sampler, ours, samplers, draws["sampler_epoch"] or 0)
    if "obstacle" in dealer:
        raise CannotDealError(f"in the saved run, {dealer['obstacle']}")
    is_own_state = (state["rank"], state["world_size"]) == (rank, world_size)
    in_step = dealer.get("in_order", loader.in_order) or state["world_size"] == 1
    if draws["ahead"] or not in_step:
        raise CannotDealError("with in_order=False, batches were delivered out of order")
    _compare_order(dealer, sampler, ours)
    theirs = Deal(**draws["deal"]) if draws["deal"] else _saved_deal(state, draws, sampler, ours)
    for deal, ranks in ((theirs, state["world_size"]), (ours, world_size)):
        if deal.replicas == 1 < ranks and not is_own_state:
            raise CannotDealError(f"no DistributedSampler splits the epoch among the {ranks} ranks")
    position = draws["delivered"]
    each = (position - theirs.first_position) * (theirs.batch_size or 1)
    rest = replace(
        ours,
        shuffle=theirs.shuffle,
        offset=min(ours.length, theirs.offset + each * theirs.replicas),
        first_position=position,
        first_place=theirs.first_place
        + each * (state["world_size"] if state["old_seeding"] else theirs.replicas),
    )
    return {
        **draws,
        "deal": asdict(rest),
        "dealer": describe(loader),
        "drawn": position,
        "replay_from": position,
        "places_before": 0,
        "samplers": None,
        "at_iter": {},
        "at_first_draw": {},
        "checksum": None,
        "next_checksum": None,
    }


def _sampler_of(loader: Loader) -> Any:
    batches = loader.batch_sampler
    if batches is not None and type(batches) is not BatchSampler:
        raise CannotDealError(f"the batches are formed by a {type(batches).__name__}")
    return loader.sampler if batches is None else batches.sampler


def _own_deal(loader: Loader, sampler: Any) -> Deal:
    """Returns the loader's way of splitting a whole epoch, without its shuffle."""
    batches: Any = loader.batch_sampler
    size, drops = (None, False) if batches is None else (batches.batch_size, batches.drop_last)
    if isinstance(sampler, DistributedSampler):
        # A subclass need not have called the constructor.
        with_fields = {"dataset", "rank", "num_replicas", "drop_last", "shuffle", "seed", "epoch"}
        if with_fields <= vars(sampler).keys() and (length := length_of(sampler.dataset)):
            rank, replicas = int(sampler.rank), int(sampler.num_replicas)
            return Deal(length, None, rank, replicas, size, bool(sampler.drop_last), drops)
    elif type(sampler) in (SequentialSampler, RandomSampler):
        length = len(sampler.data_source)
        if len(sampler) != length or getattr(sampler, "replacement", False):
            raise CannotDealError("the RandomSampler does not give each sample once")
        return Deal(length, None, 0, 1, size, False, drops)
    raise CannotDealError(f"the order comes from a {type(sampler).__name__}")


def _shuffle_options(sampler: Any) -> Dealer:
    if not isinstance(sampler, DistributedSampler):
        return {}
    if not sampler.shuffle:
        return {"shuffle": False}
    if (seed := whole_number(sampler, "seed")) is None:
        raise CannotDealError(f"a {type(sampler).__name__} shuffles without a seed")
    return {"shuffle": True, "seed": seed}


def _shuffle_of(options: Dealer, epoch: int) -> Shuffle:
    """Returns the seed with which a DistributedSampler shuffles that epoch."""
    return int(options["seed"] + epoch) if options["shuffle"] else None


def _check_subclass(sampler: Any, deal: Deal, samplers: Samplers, epoch: int) -> None:
    """Raises if a subclass of DistributedSampler changes the order, or counts its own epochs."""
    if type(sampler) is DistributedSampler or not isinstance(sampler, DistributedSampler):
        return
    wanted = replace(deal, shuffle=_shuffle_of(_shuffle_options(sampler), epoch)).indices()
    before, twin = samplers.generators.states(), copy.copy(sampler)
    twin.set_epoch(epoch)
    given = list(islice(twin, len(wanted) + 1))
    samplers.generators.set_states(before)
    if given != wanted:
        raise CannotDealError(f"a {type(sampler).__name__} has an order of its own")
    if twin.epoch != epoch:  # It would miss the epoch that a Deal finishes in its place.
        raise CannotDealError(f"a {type(sampler).__name__} counts its own epochs")


def _saved_deal(state: State, draws: Draws, sampler: Any, ours: Deal) -> Deal:
    """Works out the Deal that the saved run's own samplers gave its rank."""
    dealer = draws["dealer"]
    is_split = state["shape"]["sampler"] not in ("SequentialSampler", "RandomSampler")
    rank = dealer.get("rank", state["rank"] if is_split else 0)
    replicas = dealer.get("replicas", state["world_size"] if is_split else 1)
    checked = slice(draws["replay_from"], max(draws["delivered"], 1))
    is_provable = draws["checksum"] is not None and checked.start < checked.stop
    shuffles = list(_possible_shuffles(state, draws, sampler))
    for shuffle in shuffles if is_provable or len(shuffles) == 1 else ():
        deal = Deal(ours.length, shuffle, rank, replicas, state["shape"]["batch_size"])
        batches = islice(deal, checked.start, checked.stop)
        if not is_provable or checksum_of(batches) == draws["checksum"]:
            return deal
    raise CannotDealError(
        "the saved run's order can't be made again, so its sampler had another seed or was "
        "not one of torch's"
    )


def _possible_shuffles(state: State, draws: Draws, sampler: Any) -> Iterator[Shuffle]:
    kind, epoch = state["shape"]["sampler"], draws["sampler_epoch"] or 0
    if kind == "SequentialSampler":
        yield None
    elif kind == "RandomSampler":
        for name, saved in draws["at_first_draw"].items():
            if name == "torch":
                yield rng_states.draw_seed(torch.Generator().set_state(saved.cpu()))
            elif torch.is_tensor(saved) and saved.shape == torch.get_rng_state().shape:
                yield saved
    elif "shuffle" in draws["dealer"]:
        yield _shuffle_of(draws["dealer"], epoch)
    elif isinstance(sampler, DistributedSampler):
        yield _shuffle_of(_shuffle_options(sampler), epoch)
    else:
        # Version 1 recorded no seed. Lightning gives the sampler the run's seed, or else 0.
        yield from (state["seeds"]["torch"] + epoch, epoch, None)
