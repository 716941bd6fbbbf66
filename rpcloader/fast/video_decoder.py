"""Keeps torchcodec's frames one by one, so that clips which overlap share them.

A call is answered from the cache only if all of its frames are there. Otherwise it runs as written.
When the node is asked for the same stretch of a video for the second time, it decodes and keeps the
whole stretch, since clips with random starts would take hundreds of epochs to cover it.
"""

import bisect
import collections
import hashlib
import inspect
import io
import logging
import numbers
import os
import pickle
import stat
import sys
import time
import weakref
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
import wrapt

from rpcloader.cache.keys.files import Stamp, are_settled
from rpcloader.fast import decoded, patches, switch
from rpcloader.payload.buffers.allocators import bytes_of

logger = logging.getLogger(__name__)

PATH = "torchcodec's frames"
PROFILED_AS = {"_kept_frames": "video frames from the cache (fast path)"}

_FSSPEC_FILE = ("fsspec.implementations.local", "LocalFileOpener")
# The attribute in which a `VideoDecoder` has FFmpeg's decoder.
_NATIVE = "_decoder"
# The verdicts on a stretch. Its frames are used only once it has been found sound.
_SOUND, _DAMAGED = b"sound", b"damaged"
_STRETCH_FRAMES = 256
# A decoder remembers fewer frames than this: H.264 and HEVC refer to at most 16.
_REMEMBERED_FRAMES = 64
# Where a container that holds all of its frames names itself. A playlist, say, holds only paths.
_SIGNATURES = [(4, b"ftyp"), (0, b"\x1a\x45\xdf\xa3"), (8, b"AVI ")]
# The decoder's arguments that a key can stand for. It is left alone if it is given any other.
_SETTINGS = {"stream_index", "dimension_order", "num_ffmpeg_threads", "seek_mode", "output_dtype"}
# The arguments for which None is the same as leaving them out.
_OPTIONAL = {"stream_index", "device", "transforms", "custom_frame_mappings"}


class _Video(NamedTuple):
    key: bytes
    # A path that leads to the very file that the user's decoder has open, or the video's bytes.
    source: str | bytes
    settings: dict[str, Any]
    # What stood for the source's contents in `key`.
    identity: object
    # The latest frames that the cache has given in the decoder's place, and that it has yet to see.
    skipped: collections.deque[int]
    # The value of `decoded.unordered_requests` when the decoder was made.
    made_in: int

    def is_unchanged(self) -> bool:
        return type(self.source) is bytes or _file_identity(self.source) == self.identity

    def open(self, decoder: Any) -> None:
        """Gives `decoder` the attributes that it lacks. The user may have changed the others."""
        opened = object.__new__(type(decoder))
        _own["__init__"](opened, self.source, device="cpu", **self.settings)
        vars(decoder).update(vars(opened) | vars(decoder))

    @property
    def stretch_frames(self) -> int:
        """An approximate seek may find another frame than reading on would, so it gets one."""
        return 1 if "approximate" in self.settings.values() else _STRETCH_FRAMES


class _Frames(NamedTuple):
    data: torch.Tensor
    pts_seconds: Sequence[float]
    duration_seconds: Sequence[float]


_videos: "weakref.WeakKeyDictionary[Any, _Video]" = weakref.WeakKeyDictionary()
_own: dict[str, Callable[..., Any]] = {}


def _file_identity(path: str | bytes | Path) -> object:
    """None for a file that has changed so lately that a further change might not show."""
    now_ns = time.time_ns()
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None  # The source may be a URL.
    stamp = Stamp(stat.S_IFMT(found.st_mode), found.st_size, found.st_mtime_ns, found.st_ctime_ns)
    is_usable = stamp.kind == stat.S_IFREG and are_settled({"": stamp}, now_ns)
    return (found.st_dev, found.st_ino, *stamp) if is_usable else None


def _path_of(source: Any) -> str | Path | None:
    if (type(source).__module__, type(source).__name__) == _FSSPEC_FILE:
        source = source.f
    if type(source) is io.BufferedReader:
        source = source.raw
    if type(source) is io.FileIO and not source.closed:
        return f"/proc/self/fd/{source.fileno()}"
    return source if isinstance(source, str | Path) else None


def _video_of(decoder: Any, source: Any, settings: dict[str, Any]) -> _Video | None:
    """None unless the source is a video in one piece, which can be told from any other."""
    identity: object
    if type(source) is bytes:
        start, identity = source, hashlib.sha256(source).digest()
    elif (path := _path_of(source)) and _file_identity(path) and os.access(path, os.R_OK):
        # As with the decoder's own descriptor, the file stays readable if it is removed.
        fd = os.open(path, os.O_RDONLY)
        weakref.finalize(decoder, os.close, fd)
        source = f"/proc/self/fd/{fd}"
        start, identity = os.pread(fd, 12, 0), _file_identity(source)
    else:
        return None
    key = decoded.key_of(sys.modules["torchcodec"].__version__, identity, sorted(settings.items()))
    skipped: collections.deque[int] = collections.deque(maxlen=_REMEMBERED_FRAMES)
    video = _Video(key, source, settings, identity, skipped, decoded.unordered_requests)
    return video if identity and _is_container(start) else None


def _is_container(start: bytes) -> bool:
    return any(start.startswith(signature, at) for at, signature in _SIGNATURES)


def _construct(own: Callable[..., None], decoder: Any, args: Any, kwargs: Any) -> None:
    if not _is_torchcodecs(decoder):
        return own(*args, **kwargs)
    settings = {
        name: value for name, value in kwargs.items() if value is not None or name not in _OPTIONAL
    }
    source = args[0] if args else settings.pop("source", None)
    is_on_cpu = str(settings.pop("device", torch.get_default_device())) == "cpu"
    is_usual = is_on_cpu and len(args) <= 1 and settings.keys() <= _SETTINGS and _is_on()
    _videos.pop(decoder, None)
    video = _video_of(decoder, source, settings) if is_usual else None
    # Opening a video decodes a frame, which would be most of what a clip from the cache costs.
    attributes = _note(video.key) if video and isinstance(source, str | Path) else None
    if attributes:
        vars(decoder).pop(_NATIVE, None)
        vars(decoder).update(pickle.loads(attributes))
    else:
        own(*args, **kwargs)
        path = _path_of(source)
        if video is None or (path and _file_identity(path) != video.identity):
            return None  # The file may have been replaced since we opened it.
        if decoded.is_wanted(video.key, decoded.MIN_PIXEL_BYTES):
            facts = {name: value for name, value in vars(decoder).items() if name != _NATIVE}
            decoded.put(video.key, [memoryview(pickle.dumps(facts))])
    if video:
        _videos[decoder] = video
    return None


def _note(key: bytes) -> bytes | None:
    parts = decoded.get(key, lambda sizes: [memoryview(bytearray(sizes[0]))])
    return bytes(parts[0]) if parts else None


def _native_decoder(decoder: Any) -> Any:
    """Takes the place of the attribute through which every method of a decoder decodes."""
    video = _videos.get(decoder) if _is_torchcodecs(decoder) else None
    if _NATIVE not in vars(decoder):
        if video is None:
            raise AttributeError(_NATIVE)
        video.open(decoder)
    if video and video.skipped:
        _catch_up(decoder, video)
    return vars(decoder)[_NATIVE]


def _catch_up(decoder: Any, video: _Video) -> None:
    """Decodes the frames that came from the cache, as a decoder hides damage with what it has seen.

    A decoder that is kept from batch to batch has no past to restore: which batches it has served
    depends on which worker was free.
    """
    skipped = list(video.skipped) if video.made_in == decoded.unordered_requests else []
    video.skipped.clear()
    for index in skipped:
        _own["get_frame_at"](decoder, index)


def _set_native_decoder(decoder: Any, native: Any) -> None:
    vars(decoder)[_NATIVE] = native


def _reduce(own: Callable[..., Any], decoder: Any, args: Any, kwargs: Any) -> Any:
    """A copy gets only the attributes, so it couldn't open the video or catch up by itself."""
    getattr(decoder, _NATIVE, None)
    return own(*args, **kwargs)


def _is_torchcodecs(decoder: Any) -> bool:
    """A subclass may give other frames, and may not even be hashable."""
    return type(decoder).__module__.startswith("torchcodec.")


def _is_on() -> bool:
    return decoded.is_on() and switch.is_on(PATH)


def _as_python(asked: Any) -> Any:
    """Makes a list or an int of only those arrays and numbers that torchcodec is sure to take."""
    if type(asked) is np.ndarray and asked.ndim == 1 and asked.dtype == np.int64:
        (stride,) = asked.strides
        return asked.tolist() if stride > 0 and stride % asked.itemsize == 0 else None
    if type(asked) is torch.Tensor and asked.is_cpu and asked.layout == torch.strided:
        return asked.tolist()
    return int(asked) if isinstance(asked, np.integer) else asked


def _indices(method: str, given: dict[str, Any], length: int) -> tuple[list[int], bool] | None:
    """The frames that a call asks for and whether it gives a batch. None if it is unusual."""
    asked: Any = given.get("key", given.get("index", given.get("indices")))
    if method == "get_frames_in_range":
        asked = slice(given["start"], given["stop"], given.get("step", 1))
    if type(asked) is slice and method in ("__getitem__", "get_frames_in_range"):
        if not all(type(n) is int or n is None for n in (asked.start, asked.stop, asked.step)):
            return None
        is_forwards = asked.step is None or asked.step > 0
        indices, is_batch = list(range(length)[asked]) if is_forwards else [], True
    elif method == "__getitem__" and not isinstance(asked, numbers.Integral):
        return None
    else:
        is_batch = method == "get_frames_at"
        indices = _as_python(asked) if is_batch else [_as_python(asked)]
    is_usual = type(indices) is list and all(type(i) is int and 0 <= i < length for i in indices)
    return (indices, is_batch) if is_usual and indices else None


def _frame_key(video: _Video, index: int, is_batch: bool) -> bytes:
    # If a video's resolution changes, a frame in a batch is scaled and a single one is not.
    return hashlib.sha256(b"%b%d,%d" % (video.key, index, is_batch)).digest()


def _kept_frames(video: _Video, indices: list[int], is_batch: bool) -> _Frames | None:
    """Reads each frame straight into its place in the batch."""
    rows: Any = None
    notes: list[Any] = []

    def allocate(sizes: Sequence[int]) -> list[memoryview]:
        nonlocal rows
        if rows is None:
            rows = torch.empty(len(indices), sizes[1], dtype=torch.uint8, device="cpu")
        fits = rows.shape[1] == sizes[1]
        data = bytes_of(rows[len(notes)]).data if fits else memoryview(bytearray(sizes[1]))
        return [memoryview(bytearray(sizes[0])), data]

    for index in indices:
        parts = decoded.get(_frame_key(video, index, is_batch), allocate)
        if parts is None:
            return None
        notes.append(msgspec.msgpack.decode(parts[0]))
    layouts, starts, durations = zip(*notes, strict=True)
    if any(layout != layouts[0] for layout in layouts):
        return None
    dtype, shape, strides = layouts[0]
    values = rows.view(getattr(torch, dtype))
    if is_batch:
        shape, strides = [len(indices), *shape], [values.shape[1], *strides]
    return _Frames(values.as_strided(shape, strides).detach(), starts, durations)


def _result(method: str, frames: _Frames) -> Any:
    library = sys.modules["torchcodec"]
    if method == "__getitem__":
        return frames.data
    if method == "get_frame_at":
        return library.Frame(frames.data, frames.pts_seconds[0], frames.duration_seconds[0])
    times = (torch.tensor(each, dtype=torch.float64, device="cpu") for each in frames[1:])
    return library.FrameBatch(frames.data, *times)


def _read(method: str) -> Callable[..., Any]:
    signature = inspect.signature(_own[method])

    def call(own: Callable[..., Any], decoder: Any, args: Any, kwargs: Any) -> Any:
        video = _videos.get(decoder) if _is_torchcodecs(decoder) and _is_on() else None
        try:
            given = signature.bind(decoder, *args, **kwargs).arguments if video else None
        except TypeError:
            given = None  # The method itself refuses the call below, in its own words.
        asked = _indices(method, given, len(decoder)) if given else None
        if not (video and asked and video.is_unchanged()):
            return own(*args, **kwargs)
        indices, is_batch = asked
        stretches = sorted({index // video.stretch_frames for index in indices})
        verdicts = [_note(decoded.key_of(video.key, n, is_batch)) for n in stretches]
        frames = _kept_frames(video, *asked) if set(verdicts) == {_SOUND} else None
        decoded.count(frames is not None)
        if frames:
            video.skipped.extend(sorted(set(indices)))
            return _result(method, frames)
        try:
            result = own(*args, **kwargs)
        except RuntimeError:
            # After a failure the decoder may give other frames than a fresh one, even sound ones.
            del _videos[decoder]
            raise
        if _DAMAGED not in verdicts:
            _keep(decoder, video, stretches, *asked, method, result)
        return result

    return call


def _keep(
    decoder: Any,
    video: _Video,
    stretches: list[int],
    indices: list[int],
    is_batch: bool,
    method: str,
    result: Any,
) -> None:
    data = result if method == "__getitem__" else result.data
    frame_bytes, span = data.nbytes // len(indices), video.stretch_frames
    if frame_bytes < decoded.MIN_PIXEL_BYTES:
        return
    expected = dict(zip(indices, data if is_batch else [data], strict=True))
    # Our reading must not move the user's decoder, whose next frames could depend on its place.
    ours, verdicts = object.__new__(type(decoder)), {}
    for number in stretches:
        stretch = range(len(decoder))[number * span : (number + 1) * span]
        key = decoded.key_of(video.key, number, is_batch)
        if decoded.is_wanted(key, len(stretch) * frame_bytes):
            is_sound = _keep_stretch(ours, video, stretch, is_batch, expected)
            verdicts[key] = _SOUND if is_sound else _DAMAGED
    frames = _kept_frames(video, indices, is_batch) if verdicts else None
    if frames and _described(_result(method, frames)) != _described(result):
        switch.switch_off(PATH, "a clip from the cache is not laid out as torchcodec's is")
    elif video.is_unchanged():
        for key, verdict in verdicts.items():
            decoded.put(key, [memoryview(verdict)])


def _keep_stretch(
    decoder: Any, video: _Video, stretch: range, is_batch: bool, expected: dict[int, torch.Tensor]
) -> bool:
    """Keeps the frames, and says whether each of them is the same however it is reached.

    What a decoder paints over damage depends on the frames that it has decoded before. So each
    frame is decoded twice: by reading on from long before its group of pictures, and from a seek.
    """

    def decode(index: int) -> Any:
        if is_batch:
            return vars(_own["get_frames_at"](decoder, [index])[0]).values()
        return _own["get_frame_at"](decoder, index)

    checksums = {index: {_checksum(expected[index])} for index in stretch if index in expected}
    order = list(stretch)
    try:
        if _NATIVE not in vars(decoder):
            video.open(decoder)
        if video.stretch_frames > 1:
            key_frames = [0, *map(int, decoder._get_key_frame_indices())]
            first = key_frames[bisect.bisect(key_frames, stretch.start) - 1]
            for index in range(max(first - _REMEMBERED_FRAMES, 0), stretch.stop):
                data, *_ = decode(index)
                checksums.setdefault(index, set()).add(_checksum(data))
            # The last group goes first, so that each is reached by a seek.
            order.sort(key=lambda index: -bisect.bisect(key_frames, index))
        return all(_keep_frame(video, at, is_batch, checksums[at], *decode(at)) for at in order)
    except (RuntimeError, IndexError, EOFError, ValueError) as error:
        # The caller has not asked for that frame. Whoever does will get the error.
        logger.info("some of a video's frames are not kept, as one can't be decoded: %s", error)
        return False


def _checksum(frame: torch.Tensor) -> int | None:
    """None for a frame with gaps between its rows, which is not kept."""
    is_dense = frame.is_contiguous() or frame.permute(1, 2, 0).is_contiguous()
    return zlib.crc32(bytes_of(frame).data) if is_dense else None


def _keep_frame(
    video: _Video,
    index: int,
    is_batch: bool,
    checksums: set[int | None],
    data: torch.Tensor,
    start: float,
    duration: float,
) -> bool:
    if None in checksums or checksums != {_checksum(data)}:
        return False
    layout = str(data.dtype).removeprefix("torch."), tuple(data.shape), data.stride()
    note = msgspec.msgpack.encode((layout, float(start), float(duration)))
    decoded.put(_frame_key(video, index, is_batch), [memoryview(note), bytes_of(data).data])
    return True


def _described(result: Any) -> object:
    if isinstance(result, torch.Tensor):
        return result.dtype, result.shape, result.stride(), result.dim() == 1 and result.tolist()
    return result if type(result) is float else list(map(_described, vars(result).values()))


def install(module: ModuleType) -> None:
    kind = module.VideoDecoder
    methods = ("__getitem__", "get_frame_at", "get_frames_at", "get_frames_in_range")
    _own.update({name: getattr(kind, name) for name in ("__init__", *methods)})
    if patches.is_unpatched(kind) and hasattr(kind, "_get_key_frame_indices"):
        setattr(kind, _NATIVE, property(_native_decoder, _set_native_decoder))
        wrapt.wrap_function_wrapper(kind, "__init__", _construct)
        wrapt.wrap_function_wrapper(kind, "__reduce_ex__", _reduce)
        for name in methods:
            wrapt.wrap_function_wrapper(kind, name, _read(name))
