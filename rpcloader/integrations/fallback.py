"""Gives an epoch back to torch's local workers, when the nodes turn out unable to serve it.

By then the epoch has drawn its base seed and its first indices. torch's iterator is given both, so
it makes the batches that it would have made if it had run the epoch from the start.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from rpcloader.torch_compat import torch_internals


class _Resuming:
    """A sampler whose first pass goes on with an iterator that has been started already."""

    def __init__(self, begun: Iterator[Any], sampler: Iterable[Any]) -> None:
        self._begun: Iterator[Any] | None = begun
        self._sampler = sampler

    def __iter__(self) -> Iterator[Any]:
        # torch calls `iter()` twice and draws only from the second result. Being a generator
        # function, this method doesn't give `begun` away on the first call.
        begun, self._begun = self._begun, None
        yield from self._sampler if begun is None else begun

    def __len__(self) -> int:
        return len(self._sampler)  # type: ignore[arg-type]


class StandInLoader(DataLoader[Any]):
    """Our own copy of a program's loader. It gets no warning if it runs on torch's workers."""

    def __init__(self, original: DataLoader[Any]) -> None:
        torch_internals.copy_loader_fields(original, self)


def on_torchs_workers(
    loader: DataLoader[Any], seed_source: torch.Generator, indices: Iterator[Any] | None
) -> Iterator[Any]:
    """`seed_source` gives the epoch's base seed. `indices` is None for an iterable dataset."""
    stand_in = StandInLoader(loader)
    fields = vars(stand_in)
    fields["generator"] = seed_source
    if indices is not None:
        name = "sampler" if stand_in.batch_sampler is None else "batch_sampler"
        fields[name] = _Resuming(indices, fields[name])
    return torch_internals.torch_iterator(stand_in)
