"""Real images and video, loaded by unedited code through torch and through rpcloader.

"Cache off" is a launcher with `--cache-bytes 0`. "Later epochs" is a launcher with the default
cache, once it has served the dataset twice.
"""

import os
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import count, islice

from torch.utils.data import Dataset, SubsetRandomSampler

from benchmarks import datasets, files, recipes
from benchmarks import peers as rewritten
from benchmarks.bench import Bench, Skipped
from benchmarks.consume import WARM_UP_S, take_turn, touch
from benchmarks.contenders import (
    Workload,
    local_loader,
    long_epochs,
    open_rpcdataloader,
    remote_loader,
)
from benchmarks.link import new_namespace
from benchmarks.outside import open_outside
from benchmarks.results import RPCDATALOADER, RPCLOADER, TORCH, Rounds, Row, Table, Target
from benchmarks.servers import NO_CACHE, Node
from benchmarks.suites.throughput import TRAINER_CPU
from examples.photos import TYPICAL_IMAGENET_SIZE

REAL = Table("Real workloads, samples/s", (RPCLOADER, TORCH))
CACHE_COST = Table("Where the cache can't help, samples/s")
CACHE_OFF, LATER = f"{RPCLOADER}, cache off", f"{RPCLOADER}, later epochs"
BATCH_SIZE = 32
NO_SLOWER = Target("at least", 0.97, CACHE_OFF, within_noise=True)


def imagefolder(bench: Bench) -> list[Row]:
    """ImageFolder with the standard training recipe, with the cache off and in later epochs."""
    dataset = recipes.image_folder(files.photos(bench.folder), recipes.training())
    return _beside_torch(bench, "imagefolder: the training recipe", dataset, 2, 4)


def evaluation(bench: Bench) -> list[Row]:
    """The same with the evaluation recipe: resize, centre crop, normalise."""
    dataset = recipes.image_folder(files.photos(bench.folder), recipes.evaluation())
    return _beside_torch(bench, "evaluation: resize and centre crop", dataset)


def v2(bench: Bench) -> list[Row]:
    """The same with torchvision's v2 training preset."""
    dataset = recipes.image_folder(files.photos(bench.folder), recipes.v2_preset())
    return _beside_torch(bench, "v2: torchvision's training preset", dataset)


def timm(bench: Bench) -> list[Row]:
    """The same with timm's default training transform and bicubic resizing."""
    dataset = recipes.image_folder(files.photos(bench.folder), recipes.timm_default())
    return _beside_torch(bench, "timm: its default with bicubic", dataset)


def webdataset(bench: Bench) -> list[Row]:
    """The training recipe on the same JPEGs in WebDataset's shards."""
    # The shards are listed many times over, so that no epoch ends within a turn.
    dataset = recipes.web_dataset(files.shards(bench.folder) * 100)
    return _beside_torch(bench, "webdataset: the training recipe", dataset)


def huggingface(bench: Bench) -> list[Row]:
    """The training recipe on the same JPEGs as bytes in a Hugging Face dataset."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    dataset = recipes.hugging_face(files.arrow_table(bench.folder))
    return _beside_torch(bench, "huggingface: the training recipe", dataset)


def video(bench: Bench) -> list[Row]:
    """torchcodec clips of 8 frames with random starts, from 640x360 H.264. Needs ffmpeg."""
    if not shutil.which("ffmpeg"):
        raise Skipped("it needs the ffmpeg command")
    dataset = recipes.Clips(files.videos(bench.folder))
    options = long_epochs(dataset, batch_size=2)
    contenders = {
        # Each of the earlier epochs takes ten clips from each video.
        LATER: _after_two_epochs(bench, Node(), dataset, 10 * len(dataset), options),
        CACHE_OFF: remote_loader(bench, NO_CACHE, dataset, **options),
        TORCH: nullcontext(local_loader(bench, dataset, **options)),
    }
    targets = {CACHE_OFF: [], LATER: [Target("at least", 4, TORCH)]}
    return _rows(bench, "video: torchcodec clips", contenders, targets)


def peers(bench: Bench) -> list[Row]:
    """imagefolder against the recipe rewritten for v2, SPDL, Grain and (as root) Ray Data."""
    root = files.photos(bench.folder)
    dataset = recipes.image_folder(root, recipes.training())
    on_tensors, options = rewritten.on_uint8_tensors(root), long_epochs(dataset, BATCH_SIZE)
    in_threads = {
        "SPDL, FFmpeg": rewritten.spdl_with_ffmpeg,
        "SPDL, torchvision": rewritten.spdl_with_torchvision,
        "Grain": rewritten.grain_with_torchvision,
    }
    others = {
        f"{TORCH}, v2 on uint8": nullcontext(local_loader(bench, on_tensors, **options)),
        **{
            name: nullcontext(rewritten.Restartable(partial(start, root, BATCH_SIZE, bench.cores)))
            for name, start in in_threads.items()
        },
        RPCDATALOADER: open_rpcdataloader(
            bench, Workload(partial(datasets.jpegs, str(root)), BATCH_SIZE)
        ),
    }
    with ExitStack() as stack:
        try:
            namespace = stack.enter_context(new_namespace("ray"))
        except Skipped as reason:
            bench.notes.append(f"peers: Ray Data was left out, as {reason}.")
        else:
            start = partial(rewritten.ray_data, root, BATCH_SIZE, bench.cores, bench.folder / "ray")
            others["Ray Data"] = open_outside(bench, start, namespace=namespace)
        targets = {
            subject: [Target("at least", bound, peer) for peer in others]
            for subject, bound in ((CACHE_OFF, 1), (LATER, 2))
        }
        contenders = {**_unedited(bench, dataset), **others}
        return _rows(bench, "peers: the training recipe", contenders, targets)


def tenfold(bench: Bench) -> Iterator[Row]:
    """imagefolder when its decoded pixels are ten times the cache, against the cache off."""
    dataset = recipes.image_folder(files.photos(bench.folder), recipes.training())
    (width, height), options = TYPICAL_IMAGENET_SIZE, long_epochs(dataset, BATCH_SIZE)
    small = Node(cache_bytes=len(dataset) * width * height * 3 // 10)
    contenders = {
        RPCLOADER: _after_two_epochs(bench, small, dataset, len(dataset), options),
        CACHE_OFF: remote_loader(bench, NO_CACHE, dataset, **options),
    }
    rates = _take_turns(bench, contenders)["samples_per_s"]
    yield Row(CACHE_COST, "tenfold: a dataset ten times the cache", rates, [NO_SLOWER])


def once(bench: Bench) -> Iterator[Row]:
    """imagefolder when no file is read twice, against the cache off."""
    # Each turn reads other files, and none of them is among those of the other benchmarks.
    turns = bench.options.rounds + 1
    root = files.photos(bench.folder, turns * files.PHOTOS, first=files.PHOTOS)
    dataset = recipes.image_folder(root, recipes.training())

    @contextmanager
    def new_files_each_turn(node: Node) -> Iterator[Iterator[Iterable]]:
        sampler = SubsetRandomSampler([])

        def epochs() -> Iterator[Iterable]:
            for turn in count():
                sampler.indices = range(turn, len(dataset), turns)
                yield loader

        with remote_loader(bench, node, dataset, batch_size=BATCH_SIZE, sampler=sampler) as loader:
            remaining = epochs()
            time_an_epoch(remaining)  # The first epoch also builds the dataset on the node.
            yield remaining

    def time_an_epoch(epochs: Iterator[Iterable]) -> dict[str, float]:
        batches = iter(next(epochs))
        next(batches)
        began = time.perf_counter()
        return {"rate": sum(map(touch, batches)) / (time.perf_counter() - began)}

    contenders = {RPCLOADER: new_files_each_turn(Node()), CACHE_OFF: new_files_each_turn(NO_CACHE)}
    rates = bench.compare(contenders, time_an_epoch)["rate"]
    yield Row(CACHE_COST, "once: a dataset that is read only once", rates, [NO_SLOWER])


def _beside_torch(
    bench: Bench, label: str, dataset: Dataset, cache_off: float = 1.4, later: float = 2.5
) -> list[Row]:
    """`cache_off` and `later` are the targets, as multiples of torch's rate."""
    bounds = {CACHE_OFF: cache_off, LATER: later}
    targets = {subject: [Target("at least", bound, TORCH)] for subject, bound in bounds.items()}
    return _rows(bench, label, _unedited(bench, dataset), targets)


def _unedited(bench: Bench, dataset: Dataset) -> dict:
    options = long_epochs(dataset, BATCH_SIZE)
    return {
        LATER: _after_two_epochs(bench, Node(), dataset, files.PHOTOS, options),
        CACHE_OFF: remote_loader(bench, NO_CACHE, dataset, **options),
        TORCH: nullcontext(local_loader(bench, dataset, **options)),
    }


@contextmanager
def _after_two_epochs(
    bench: Bench, node: Node, dataset: Dataset, samples: int, options: Mapping
) -> Iterator[Iterable]:
    with remote_loader(bench, node, dataset, **options) as loader:
        for _ in range(2):
            for _ in islice(loader, samples // options["batch_size"]):
                pass
        yield loader


def _take_turns(bench: Bench, contenders: Mapping) -> Mapping[str, Rounds]:
    turn = partial(take_turn, seconds=bench.options.seconds, warm_up_s=WARM_UP_S)
    return bench.compare(contenders, turn)


def _rows(
    bench: Bench, label: str, contenders: Mapping, targets: Mapping[str, list[Target]]
) -> list[Row]:
    """Return a row for each of rpcloader's variants in `targets`. The rows share the peers."""
    results, rows = _take_turns(bench, contenders), []
    for table, metric in ((REAL, "samples_per_s"), (TRAINER_CPU, "cpu_us_per_sample")):
        figures = results[metric]
        others = {name: rounds for name, rounds in figures.items() if name not in targets}
        for subject in targets:
            ours = {RPCLOADER: figures[subject]} if subject in figures else {}
            case = label + subject.removeprefix(RPCLOADER)
            rows.append(Row(table, case, ours | others, targets[subject] if table is REAL else ()))
    return rows
