"""Draws ahead from the sampler, never so far that the order could change, and packs requests."""

import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import BatchSampler, RandomSampler

from rpcloader.payload import requests
from rpcloader.payload.pickling import Payload, pack_batch, unpack_request
from rpcloader.torch_compat import torch_internals
from rpcloader.torch_compat.seeding import derive_seed
from rpcloader.trainer.epochs.checkpoint_format import Draws
from rpcloader.trainer.epochs.epoch_indices import EpochIndices
from rpcloader.trainer.epochs.map_style.plan import MapPlan

# A fixed order is drawn far ahead. The distance grows step by step, to keep the first batch prompt.
_FIRST_LOOKAHEAD = 128
_LOOKAHEAD_GROWTH = 2
MAX_LOOKAHEAD = 2048
# A worker stays busy if it has the batch that it is making, and its next one.
BATCHES_PER_WORKER = 2
_DRAWS_PER_SUBMISSION = 8
_SCATTERED_SAMPLES = 6
_MAX_PROBED_OF_BATCH = 16
_POSITION_BITS = 40
_LIST_ITERATORS = {type(iter([0])), type(iter(())), type(iter(range(0)))}
_ARRAY_ITERATOR = type(iter(np.empty(0)))


class _Order(NamedTuple):
    """What a sampler's iterator shows of itself, once it has been drawn from."""

    # Whether nothing that the training loop does can change the rest of the order.
    is_fixed: bool
    # From this position on, a draw moves a generator that later epochs shuffle with.
    moves_generator_from: int | None = None


def _order_of(iterator: Any) -> _Order:
    if type(iterator) is _ARRAY_ITERATOR:  # Any object with a `__getitem__` has one of these.
        return _Order(type(iterator.__reduce__()[1][0]) in (np.ndarray, tuple))
    running = torch_internals.running_sampler(iterator)
    if running is None:
        return _Order(type(iterator) in _LIST_ITERATORS)
    sampler, inner = running
    if isinstance(sampler, BatchSampler):
        is_fixed, sample = _order_of(inner)
        return _Order(is_fixed, None if sample is None else sample // sampler.batch_size)
    if isinstance(sampler, RandomSampler) and sampler.generator is not None:
        # This sampler shuffles again as it ends. Unless its order is a single permutation, it also
        # draws from the generator all through the epoch.
        is_one_permutation = not sampler.replacement and len(sampler) <= len(sampler.data_source)
        return _Order(is_one_permutation, len(sampler))
    return _Order(True)


class BatchRequests:
    """The requests of the batches that have been drawn and not delivered, by position."""

    def __init__(
        self,
        indices: EpochIndices,
        plan: MapPlan,
        saved: Draws | None,
        may_start_spent: bool,
    ) -> None:
        self.pending: dict[int, Payload] = {}
        # How far to draw ahead to keep the workers busy, when the order is not fixed.
        self.needed_ahead = plan.torch_lookahead or BATCHES_PER_WORKER
        self._indices, self._plan = indices, plan
        self._saved, self._may_start_spent = saved, may_start_spent
        self._has_begun = False
        self._order: _Order | None = None

    def give_back(self) -> Iterator[Any]:
        """Returns all of the epoch's indices, for torch's workers. None may be delivered yet."""
        drawn = [batch_in(self.pending[position]).indices for position in sorted(self.pending)]
        return _followed_by_error(chain(drawn, self._indices.iterator), self._indices.error)

    @property
    def delivered(self) -> int:
        return self._indices.bookmark.now.total

    @property
    def is_held_back(self) -> bool:
        """Whether the sampler is drawn only a little ahead, as it may react to training."""
        is_open = self._order is not None and not self._order.is_fixed
        return is_open and self._plan.lookahead is None and not self._plan.has_old_seeding

    def prime(self) -> None:
        """Draws the batches that torch would give its workers inside `iter()`."""
        limit = self._plan.lookahead
        count = self._plan.torch_lookahead
        self._begin(lambda: self._draw_until(count if limit is None else min(count, limit + 1)))

    def fill(self, on_drawn: Callable[[], None]) -> None:
        """Draws ahead of the next batch. `on_drawn` is called now and then, for a slow sampler."""
        # Ctrl-C may have come between the beginning and the first draw.
        if self._has_begun and (self._indices.drawn or self._indices.exhausted):
            self._fill(on_drawn)
        else:
            self._begin(lambda: self._fill(on_drawn))

    def _begin(self, draw: Callable[[], None]) -> None:
        indices = self._indices
        if self._saved:
            self.pending = indices.replay(self._saved, self._request)
            self._has_begun = True
            draw()
            return
        before = indices.samplers.generators.states() if self._may_start_spent else {}
        with indices.first_draws():
            self._has_begun = True
            draw()
        if self._may_start_spent and not indices.drawn and not indices.error:
            # The loaded sampler stood at the end of its last pass, so start it once more.
            indices.is_torn = True
            indices.samplers.generators.set_states(before)
            indices.exhausted = self._may_start_spent = self._has_begun = False
            indices.start()
            indices.is_torn = False
            self._begin(draw)

    def _fill(self, on_drawn: Callable[[], None]) -> None:
        indices, count = self._indices, self._indices.bookmark.now.total
        if self._order is None:
            self._draw_until(max(1, indices.drawn) if indices.drawn > count else indices.drawn + 1)
            self._order = _order_of(indices.iterator)
        end = count + self._lookahead(count, self._order) + 1
        while end - indices.drawn > _DRAWS_PER_SUBMISSION and not indices.exhausted:
            self._draw_until(indices.drawn + _DRAWS_PER_SUBMISSION)
            on_drawn()
        self._draw_until(end)

    def _draw_until(self, end: int) -> None:
        indices = self._indices
        while indices.is_torn or (not indices.exhausted and indices.drawn < end):
            indices.draw(self._request, self.pending)

    def _lookahead(self, count: int, order: _Order) -> int:
        plan = self._plan
        ahead = min(MAX_LOOKAHEAD, _FIRST_LOOKAHEAD + _LOOKAHEAD_GROWTH * count)
        if plan.lookahead is not None:
            ahead = min(ahead, plan.lookahead)
        elif self.is_held_back:
            ahead = self.needed_ahead
        elif order.moves_generator_from is not None and not plan.has_old_seeding:
            # If the loop leaves the epoch early, torch never gets as far as that draw.
            ahead = min(ahead, max(order.moves_generator_from - 1 - count, plan.torch_lookahead))
        if plan.length:
            ahead = min(ahead, self._room_in_epoch(count, plan.length))
        if not ahead and count + 1 == self._indices.length():
            ahead = 1  # A checkpoint after the last batch must know that the sampler has ended.
        return ahead

    def _room_in_epoch(self, count: int, length: int) -> int:
        """Limits the lookahead, so that an endless sampler doesn't shuffle before `set_epoch`."""
        indices = self._indices
        if indices.drawn <= length and hasattr(indices.samplers.outermost, "__len__"):
            return length - count  # One more draw finds its end, or shows that it has none.
        return min(length, max(length - 1 - count % length, self._plan.torch_lookahead))

    def _request(self, position: int, indices: Any, places: Sequence[int] | None) -> Payload:
        plan = self._plan
        if plan.has_old_seeding:
            parts = (plan.base_seed, plan.epoch)
            whole = ("samples", *parts) if places is not None else (*parts, plan.rank, position)
            return pack_batch(derive_seed(*whole), indices, places)
        # Persistent workers keep their base seed, so only the epoch's number can vary their draws.
        seed = plan.epoch << _POSITION_BITS if plan.persistent else 0
        return pack_batch(seed + position if places is None else seed, indices, places)

    def probe(self, dataset_length: int | None) -> requests.Probe:
        """Picks samples to compare, alternately from the first batch and from all over."""
        first, *later = (
            self.pending[p] for p in sorted(self.pending) if p >= self._indices.delivered
        )
        own = self._keys_in(first)
        # A resumed epoch must load none of the samples that it skips.
        if self._saved is None and dataset_length and all(type(key) is int for key in own):
            # The golden ratio scatters them, so that they don't fall in step with the classes.
            shares = (n * 0.618034 % 1 for n in range(1, _SCATTERED_SAMPLES))
            others = [dataset_length - 1, *(int(dataset_length * share) for share in shares)]
        else:
            picked = later[:: max(1, len(later) // _SCATTERED_SAMPLES)][:_SCATTERED_SAMPLES]
            others = [key for request in picked for key in self._keys_in(request)[:1]]
        both = min(len(own), len(others))
        return _probe_of([*chain(*zip(own, others, strict=False)), *own[both:], *others[both:]])

    def probe_of_batch(self, position: int) -> requests.Probe:
        return _probe_of(self._keys_in(self.pending[position]))

    def _keys_in(self, request: Payload) -> list[Any]:
        indices = batch_in(request).indices
        if not self._plan.batched:
            return [indices]
        # A dataset's `__getitems__` may take any key, such as a slice.
        return list(islice(indices, _MAX_PROBED_OF_BATCH)) if isinstance(indices, Iterable) else []

    def describe(self, position: int, request: Payload) -> str:
        shown = _INDICES.repr(batch_in(request).indices)
        return f"batch {position} ({'indices' if self._plan.batched else 'index'} {shown})"


def _followed_by_error(indices: Iterator[Any], error: Exception | None) -> Iterator[Any]:
    yield from indices
    if error:
        raise error


def _probe_of(keys: list[Any]) -> requests.Probe:
    return requests.Probe(
        {
            repr(key) if type(key) in (int, str) else f"number {place} of the probed ones": key
            for place, key in enumerate(keys)
        }
    )


def batch_in(request: Payload) -> requests.Batch:
    inline = request.inline()
    batch: requests.Batch = unpack_request(inline.head, inline.buffers)
    return batch


_INDICES = reprlib.Repr()
_INDICES.maxlist = _INDICES.maxtuple = 512
