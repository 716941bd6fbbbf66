"""Datasets as their libraries' users write them. torch and rpcloader get the very same objects.

Each library is imported where it is used, so that a benchmark pays only for the ones it needs.
"""

import random
import wave
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from benchmarks.datasets import MEAN, STD, Sample

SIDE = 224
CLIP_FRAMES = 8


def training() -> Callable:
    from torchvision import transforms as T

    steps = [T.RandomResizedCrop(SIDE), T.RandomHorizontalFlip()]
    return T.Compose([*steps, T.ToTensor(), T.Normalize(MEAN, STD)])


def evaluation() -> Callable:
    from torchvision import transforms as T

    return T.Compose([T.Resize(256), T.CenterCrop(SIDE), T.ToTensor(), T.Normalize(MEAN, STD)])


def v2_preset() -> Callable:
    """Return the default steps of the training preset in torchvision's reference scripts."""
    from torchvision.transforms import v2

    steps = [v2.RandomResizedCrop(SIDE, antialias=True), v2.RandomHorizontalFlip()]
    steps += [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    return v2.Compose([*steps, v2.ToPureTensor()])


def timm_default() -> Callable:
    """Return timm's training transform, whose defaults include colour jitter."""
    from timm.data import create_transform

    return create_transform(SIDE, is_training=True, interpolation="bicubic")


def image_folder(root: Path, transform: Callable) -> Dataset:
    from torchvision.datasets import ImageFolder

    return ImageFolder(root, transform)


def web_dataset(shards: Sequence[str]) -> IterableDataset:
    import webdataset

    samples = webdataset.WebDataset(list(shards), shardshuffle=False).shuffle(100)
    return samples.decode("pil").to_tuple("jpg", "cls").map_tuple(training(), int)


def hugging_face(path: Path) -> Dataset:
    from datasets import load_from_disk

    return load_from_disk(path).with_transform(partial(_transform_rows, training()))


def _transform_rows(transform: Callable, rows: dict[str, list]) -> dict[str, list]:
    pixels = [transform(image.convert("RGB")) for image in rows["image"]]
    return {"pixel_values": pixels, "label": rows["label"]}


class Clips(Dataset):
    """Consecutive frames from a random start in each video, cropped and flipped."""

    def __init__(self, paths: Sequence[str]) -> None:
        from torchcodec.decoders import VideoDecoder
        from torchvision.transforms import v2

        self.paths, self.open_video = paths, VideoDecoder
        self.transform = v2.Compose([v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip()])

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Sample:
        video = self.open_video(self.paths[index])
        start = random.randint(0, len(video) - CLIP_FRAMES)
        return self.transform(video.get_frames_in_range(start, start + CLIP_FRAMES).data), index


class Texts(Dataset):
    """Passages of Python's own manual, of up to `characters` each, tokenised as they are loaded."""

    def __init__(self, characters: int, count: int) -> None:
        from pydoc_data.topics import topics

        from tokenizers import ByteLevelBPETokenizer

        manual, rng = " ".join(" ".join(topics.values()).split()), random.Random(0)
        starts = [rng.randrange(len(manual) - characters) for _ in range(count)]
        self.texts = [manual[at : at + rng.randint(characters // 2, characters)] for at in starts]
        self.tokenizer = ByteLevelBPETokenizer()
        self.tokenizer.train_from_iterator([manual], vocab_size=4000, show_progress=False)

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> Sample:
        return torch.tensor(self.tokenizer.encode(self.texts[index]).ids), index


def pad(samples: Sequence[Sample]) -> dict[str, torch.Tensor]:
    ids = pad_sequence([ids for ids, _ in samples], batch_first=True, padding_value=-1)
    labels = torch.tensor([label for _, label in samples])
    return {"input_ids": ids, "attention_mask": (ids >= 0).long(), "labels": labels}


class Recordings(Dataset):
    """The log spectrogram of each WAV file, at a random volume."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths, self.window = paths, torch.hann_window(400)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Sample:
        with wave.open(self.paths[index]) as file:
            data = bytearray(file.readframes(file.getnframes()))
        signal = torch.frombuffer(data, dtype=torch.int16) * (random.uniform(0.5, 1) / 32768)
        spectrum = torch.stft(signal, 400, 160, window=self.window, return_complex=True)
        return spectrum.abs().log1p(), index


class Streamed(IterableDataset):
    """A map-style dataset as an endless stream, of which each worker reads its own share."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def __iter__(self) -> Iterator[Sample]:
        worker = get_worker_info()
        while True:
            for index in range(worker.id, len(self.dataset), worker.num_workers):
                yield self.dataset[index]
