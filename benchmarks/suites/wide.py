"""Text and audio, small and large, through each interface that users call, beside torch."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import cycle

from torch.utils.data import DataLoader, Dataset

import rpcloader
from benchmarks import files, recipes
from benchmarks.bench import Bench
from benchmarks.consume import Batch, take_turn
from benchmarks.contenders import local_loader, long_epochs, remote_loader
from benchmarks.outside import open_outside
from benchmarks.peers import Restartable
from benchmarks.results import RPCLOADER, TORCH, Row, Table, Target
from benchmarks.servers import Node

WIDE = Table("Each interface, samples/s", (RPCLOADER, TORCH))
TORCH_STREAM, TORCH_UNBATCHED = f"{TORCH}, a stream", f"{TORCH}, batch_size=None"
FETCHES_IN_FLIGHT = 32
WARM_UP_S = 0.2


def shorttext(bench: Bench) -> Iterator[Row]:
    """Sentences of about 25 tokens, tokenised and padded in batches of 32."""
    return _text(bench, "shorttext", characters=150, batch_size=32)


def longtext(bench: Bench) -> Iterator[Row]:
    """Documents of about 3,000 tokens, tokenised and padded in batches of 8."""
    return _text(bench, "longtext", characters=16_000, batch_size=8)


def shortaudio(bench: Bench) -> Iterator[Row]:
    """Spectrograms of 1 s of sound, in batches of 64."""
    dataset = recipes.Recordings(files.recordings(bench.folder, seconds=1, count=256))
    return _each_interface(bench, "shortaudio", dataset, 64)


def longaudio(bench: Bench) -> Iterator[Row]:
    """Spectrograms of 30 s of sound, in batches of 4."""
    dataset = recipes.Recordings(files.recordings(bench.folder, seconds=30, count=16))
    return _each_interface(bench, "longaudio", dataset, 4)


def _text(bench: Bench, name: str, characters: int, batch_size: int) -> Iterator[Row]:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # A worker has one core.
    return _each_interface(bench, name, recipes.Texts(characters, 512), batch_size, recipes.pad)


def _each_interface(
    bench: Bench, name: str, dataset: Dataset, batch_size: int, collate_fn: Callable | None = None
) -> Iterator[Row]:
    [launcher], stream = bench.servers.launchers([Node()]), recipes.Streamed(dataset)
    options = {**long_epochs(dataset, batch_size), "collate_fn": collate_fn}
    stream_options = {"batch_size": batch_size, "collate_fn": collate_fn}
    remote = partial(remote_loader, bench, Node())
    unedited = partial(DataLoader, dataset, num_workers=1, **options)
    run = ["rpcloader", "run", "--workers", launcher.address, "--"]
    # Each interface has its contender, and the form of torch's loader that it is compared with.
    interfaces = {
        "run": (open_outside(bench, unedited, wrapper=run), TORCH),
        "the class": (remote(dataset, **options), TORCH),
        'seeding="worker"': (remote(dataset, seeding="worker", **options), TORCH),
        "a stream": (remote(stream, **stream_options), TORCH_STREAM),
        "handle[i]": (_through_handle(launcher.address, dataset, _index), TORCH_UNBATCHED),
        "handle.fetch": (_through_handle(launcher.address, dataset, _fetch), TORCH_UNBATCHED),
    }
    unbatched = local_loader(bench, dataset, **long_epochs(dataset, None))
    contenders = {
        **{f"{RPCLOADER}, {how}": contender for how, (contender, _) in interfaces.items()},
        TORCH: nullcontext(local_loader(bench, dataset, **options)),
        TORCH_STREAM: nullcontext(local_loader(bench, stream, **stream_options)),
        TORCH_UNBATCHED: nullcontext(Restartable(partial(_as_batches, unbatched))),
    }
    # There are many contenders, so each turn is half as long as usual.
    turn = partial(take_turn, seconds=bench.options.seconds / 2, warm_up_s=WARM_UP_S)
    rates = bench.compare(contenders, turn)["samples_per_s"]
    for how, (_, peer) in interfaces.items():
        pair = {RPCLOADER: f"{RPCLOADER}, {how}", TORCH: peer}
        rounds = {column: rates[each] for column, each in pair.items() if each in rates}
        yield Row(WIDE, f"{name}: {how}", rounds, [Target("at least", 0.9, TORCH)])


@contextmanager
def _through_handle(address: str, dataset: Dataset, read: Callable) -> Iterator[Iterable]:
    with rpcloader.RemoteDataset(address, _unchanged, dataset) as handle:
        yield Restartable(lambda: _as_batches(read(handle)))


def _unchanged(dataset: Dataset) -> Dataset:
    return dataset


def _index(handle: rpcloader.RemoteDataset) -> Iterator:
    return (handle[index] for index in cycle(range(len(handle))))


def _fetch(handle: rpcloader.RemoteDataset) -> Iterator:
    futures = deque()
    for index in cycle(range(len(handle))):
        futures.append(handle.fetch(index))
        if len(futures) == FETCHES_IN_FLIGHT:
            yield futures.popleft().result()


def _as_batches(samples: Iterable) -> Iterator[Batch]:
    """Present each sample as a batch of one, which is what the consumer counts."""
    return ([tensor[None]] for tensor, _ in samples)
