"""tf.data service as a peer: our workloads in TensorFlow's own operations.

Import it only inside a network namespace with no route out, since TensorFlow may call home.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import numpy as np
import tensorflow as tf

from benchmarks.datasets import CLASSES, DISTINCT_IMAGES, IMAGE_SHAPE, MEAN, STD
from benchmarks.processes import read_ready_line, run_module

service = tf.data.experimental.service


def _ready_made(count: int, shape: Sequence[int]) -> tf.data.Dataset:
    samples = tf.data.Dataset.range(count).map(
        lambda index: (tf.random.stateless_normal(shape, [index, 0]), index % CLASSES)
    )
    return samples.cache().repeat().shuffle(count)


def tiny() -> tf.data.Dataset:
    return _ready_made(256, [128])


def noise() -> tf.data.Dataset:
    return _ready_made(DISTINCT_IMAGES, IMAGE_SHAPE)


def jpegs(root: str) -> tf.data.Dataset:
    paths = sorted(Path(root).glob("*/*"))
    classes = sorted({path.parent for path in paths})
    files = [str(path) for path in paths], [classes.index(path.parent) for path in paths]
    return tf.data.Dataset.from_tensor_slices(files).repeat().shuffle(len(paths)).map(_load)


def _load(path: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Apply the steps of `datasets.jpegs`, with RandomResizedCrop's ranges and channels last."""
    image = tf.io.decode_jpeg(tf.io.read_file(path), channels=3, dct_method="INTEGER_ACCURATE")
    start, size, _ = tf.image.sample_distorted_bounding_box(
        tf.shape(image),
        tf.zeros([1, 0, 4]),
        min_object_covered=0,
        aspect_ratio_range=(3 / 4, 4 / 3),
        area_range=(0.08, 1),
        max_attempts=10,
        use_image_if_no_bounding_boxes=True,
    )
    crop = tf.ensure_shape(tf.slice(image, start, size), [None, None, 3])
    resized = tf.image.random_flip_left_right(
        tf.image.resize(crop, IMAGE_SHAPE[1:], antialias=True)
    )
    return (resized - 255 * tf.constant(MEAN)) / (255 * tf.constant(STD)), label


class _Array(np.ndarray):
    """An array with a tensor's `numpy` method, but without the copy that TensorFlow's makes."""

    def numpy(self) -> np.ndarray:
        return np.asarray(self)


class _Loader:
    def __init__(self, batches: tf.data.Dataset) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[list[_Array]]:
        for batch in self._batches.as_numpy_iterator():
            yield [array.view(_Array) for array in batch]


@contextmanager
def open_tfdata(
    samples: Callable[[], tf.data.Dataset], batch_size: int, cores: Sequence[int]
) -> Iterator[Iterable]:
    """Start a dispatcher and one worker on `cores`, which send whole batches over gRPC."""
    with run_module([__name__], cores) as server:
        target = read_ready_line(server, r"(grpc://\S+)")
        distribute = service.distribute(
            service.ShardingPolicy.OFF, target, compression=None, data_transfer_protocol="grpc"
        )
        yield _Loader(samples().batch(batch_size).apply(distribute).prefetch(tf.data.AUTOTUNE))


def _serve() -> None:
    dispatcher = service.DispatchServer()
    worker = service.WorkerServer(service.WorkerConfig(dispatcher.target.partition("://")[2]))
    print(dispatcher.target, flush=True)
    worker.join()


if __name__ == "__main__":
    _serve()
