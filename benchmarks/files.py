"""The files that the benchmarks read. Each set is written once in a run, and then shared."""

import random
import subprocess
import tarfile
import wave
from functools import cache
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

from examples.photos import TYPICAL_IMAGENET_SIZE, cut_photos

PHOTOS = 1024
VIDEOS, VIDEO_FRAMES, VIDEO_SIZE = 8, 48, (640, 360)
SAMPLE_RATE = 16_000
_MARGIN = 64
_SHARDS = 4


@cache
def _scenes() -> list[tuple[str, Image.Image]]:
    width, height = TYPICAL_IMAGENET_SIZE
    return list(cut_photos(per_class=16, size=(width + _MARGIN, height + _MARGIN)))


@cache
def photos(folder: Path, count: int = PHOTOS, first: int = 0) -> Path:
    """Return the root of an ImageFolder that holds the JPEGs numbered from `first`.

    Each number is another window onto a scene. No two files have the same pixels, so a cache that
    is keyed by content can't mistake one for another.
    """
    root, (width, height) = folder / f"photos-{first}-{count}", TYPICAL_IMAGENET_SIZE
    for number in range(first, first + count):
        window, index = divmod(number, len(_scenes()))
        (name, scene), (top, left) = _scenes()[index], divmod(window, _MARGIN)
        (root / name).mkdir(parents=True, exist_ok=True)
        picture = scene.crop((left, top, left + width, top + height))
        picture.save(root / name / f"{number:06}.jpg", quality=90)
    return root


def _labelled_jpegs(folder: Path) -> list[tuple[bytes, int]]:
    """Return the bytes and the label of each of the usual photos, in a shuffled order."""
    classes = sorted(photos(folder).iterdir())
    pairs = [
        (path.read_bytes(), label)
        for label, class_folder in enumerate(classes)
        for path in sorted(class_folder.iterdir())
    ]
    random.Random(0).shuffle(pairs)
    return pairs


def shards(folder: Path) -> list[str]:
    """Write the usual photos as WebDataset's tar files, and return their paths."""
    pairs = list(enumerate(_labelled_jpegs(folder)))
    paths = [str(folder / f"shard-{number}.tar") for number in range(_SHARDS)]
    for number, path in enumerate(paths):
        with tarfile.open(path, "w") as shard:
            for key, (jpeg, label) in pairs[number::_SHARDS]:
                for suffix, data in (("jpg", jpeg), ("cls", str(label).encode())):
                    member = tarfile.TarInfo(f"{key:06}.{suffix}")
                    member.size = len(data)
                    shard.addfile(member, BytesIO(data))
    return paths


def arrow_table(folder: Path) -> Path:
    """Save the usual photos as a Hugging Face dataset whose image column holds their bytes."""
    import datasets

    datasets.disable_progress_bars()
    jpegs, labels = zip(*_labelled_jpegs(folder), strict=True)
    columns = {"image": [{"bytes": jpeg, "path": None} for jpeg in jpegs], "label": labels}
    features = datasets.Features(image=datasets.Image(), label=datasets.Value("int64"))
    datasets.Dataset.from_dict(columns, features).save_to_disk(folder / "arrow")
    return folder / "arrow"


def videos(folder: Path) -> list[str]:
    """Write H.264 videos that each pan across a photograph, and return their paths."""
    width, height = VIDEO_SIZE
    scenes = cut_photos(per_class=1, size=(width + 3 * VIDEO_FRAMES, height + VIDEO_FRAMES))
    paths = [str(folder / f"video-{number}.mp4") for number in range(VIDEOS)]
    # The noise stands for a camera's. Without it, a pan would cost almost nothing to decode.
    pan = f"loop=-1:1,crop={width}:{height}:3*n:n,format=yuv420p,noise=alls=6:allf=t"
    encoder = f"-frames:v {VIDEO_FRAMES} -c:v libx264 -preset veryfast -b:v 1M".split()
    for path, (_, scene) in zip(paths, scenes, strict=True):
        scene.save(folder / "scene.bmp")
        source = ["-i", folder / "scene.bmp", "-vf", pan]
        subprocess.run(["ffmpeg", "-nostdin", "-v", "error", *source, *encoder, path], check=True)
    return paths


def recordings(folder: Path, seconds: int, count: int) -> list[str]:
    """Write 16-bit WAV files of a tone in noise, and return their paths."""
    rng, times = np.random.default_rng(0), np.arange(seconds * SAMPLE_RATE) / SAMPLE_RATE
    paths = [str(folder / f"recording-{seconds}-{number}.wav") for number in range(count)]
    for path in paths:
        signal = 8000 * np.sin(times * rng.uniform(600, 6000)) + rng.normal(0, 500, len(times))
        with wave.open(path, "wb") as file:
            file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
            file.writeframes(signal.astype("<i2").tobytes())
    return paths
