"""From the cache, a decoder's caller gets all that the decoder would have given."""

import array
import copy
import dataclasses
import functools
import io
import json
import os
import subprocess
import sys
import types
from operator import methodcaller

import numpy as np
import pytest
import torch
import torchvision.io
from PIL import Image, ImageFile, JpegImagePlugin, PngImagePlugin

import rpcloader
from rpcloader.fast import array_decoders, decoded, hooks, switch, video_decoder
from tests.fast.pictures import described, encoded, noise

SIZE = 300, 200


def assert_kept(decode, hits=2):
    """A first sighting, a miss that is kept, and two hits."""
    with switch.suspended():
        expected = described(decode())
    decoded.take_counts()
    assert [described(decode()) for _ in range(4)] == [expected] * 4
    assert decoded.take_counts()[0] == hits


def png_with_text_at_its_end():
    text = PngImagePlugin.PngInfo()
    text.add(b"prVt", b"late", after_idat=True)
    data = encoded(noise(SIZE, "RGBA"), "PNG", pnginfo=text)
    PngImagePlugin.putchunk(late := io.BytesIO(), b"tEXt", b"note\0after the pixels")
    return data[:-12] + late.getvalue() + data[-12:]


FILES = {
    "jpeg": lambda: encoded(noise(SIZE), dpi=(90, 90), comment=b"hello"),
    "grey": lambda: encoded(noise(SIZE, "L")),
    "cmyk": lambda: encoded(noise(SIZE, "CMYK")),
    "progressive": lambda: encoded(noise(SIZE), progressive=True) + b"trailer" * 20_000,
    "png": png_with_text_at_its_end,
}


@pytest.mark.parametrize("source", ["path", "file", "bytes"])
@pytest.mark.parametrize("name", FILES)
def test_pillow(decode_cache, tmp_path, name, source):
    (path := tmp_path / "image").write_bytes(FILES[name]())

    def decode():
        with open(path, "rb") if source != "bytes" else io.BytesIO(path.read_bytes()) as file:
            image = Image.open(path if source == "path" else file)
            own_file, was_lazy = image.fp, bool(image.tile)
            image.load()
            position = own_file.closed or own_file.tell()
        before = described(image)
        image.paste(0, (0, 0, 50, 50))  # This must not reach the cache.
        return before, image, was_lazy, position, image.fp, image.tile, image.format

    assert_kept(decode)


def test_a_draft_has_its_own_entry(decode_cache):
    data = encoded(noise((600, 400)))

    def decode(*draft):
        image = Image.open(io.BytesIO(data))
        image.draft(*draft)
        return image

    for draft in [(None, None), ("L", None), ("RGB", SIZE)]:
        assert_kept(lambda draft=draft: decode(*draft))


def test_a_file_that_differs_only_in_its_middle_is_not_mistaken(decode_cache, tmp_path):
    path, data = tmp_path / "image.jpg", bytearray(FILES["jpeg"]())
    path.write_bytes(data)
    assert_kept(lambda: Image.open(path).convert("RGB"))
    times = path.stat().st_atime_ns, path.stat().st_mtime_ns
    data[data.index(b"\xff\xdb") + 6] += 9  # A quantisation step.
    path.write_bytes(data)
    os.utime(path, ns=times)
    assert_kept(lambda: Image.open(path).convert("RGB"), hits=3)


def test_a_truncated_file_raises_although_it_was_once_allowed(decode_cache, monkeypatch):
    data = FILES["jpeg"]()[:-5000]
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert_kept(lambda: Image.open(io.BytesIO(data)).convert("RGB"))
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", False)
    for _ in range(3):
        with pytest.raises(OSError, match="truncated"):
            Image.open(io.BytesIO(data)).load()


def flipping(own):
    def patch(image):
        own(image)
        image.im = image.im.transpose(Image.Transpose.FLIP_TOP_BOTTOM)

    return patch


@pytest.mark.parametrize("name", ["load_prepare", "load_end"])
@pytest.mark.parametrize("owner", [ImageFile.ImageFile, JpegImagePlugin.JpegImageFile, "image"])
def test_a_patched_step_of_loading_runs_as_written(decode_cache, monkeypatch, owner, name):
    data, patch = FILES["jpeg"](), flipping(getattr(ImageFile.ImageFile, name))
    assert_kept(lambda: Image.open(io.BytesIO(data)).convert("RGB"))
    if owner != "image":
        monkeypatch.setattr(owner, name, patch)

    def decode():
        image = Image.open(io.BytesIO(data))
        if owner == "image":
            setattr(image, name, types.MethodType(patch, image))
        return image.convert("RGB")

    assert_kept(decode, hits=0)


def test_a_replaced_choice_of_decoder_does_not_share_pillows_entries(decode_cache, monkeypatch):
    data, own = FILES["jpeg"](), Image._getdecoder
    assert_kept(lambda: Image.open(io.BytesIO(data)).convert("RGB"))
    # The last argument asks libjpeg for its quick and inexact mode.
    monkeypatch.setattr(Image, "_getdecoder", lambda *args: own(*args[:3], (1, 1)))
    assert_kept(lambda: Image.open(io.BytesIO(data)).convert("RGB"), hits=0)


def test_a_png_that_lacks_only_its_last_bytes_still_loads(decode_cache):
    data = encoded(noise(SIZE), "PNG")[:-18]
    assert_kept(lambda: Image.open(io.BytesIO(data)).convert("RGB"), hits=0)


def test_files_whose_size_is_misreported_are_not_mistaken(decode_cache, tmp_path, monkeypatch):
    empty = os.stat(os.devnull)
    monkeypatch.setattr(decoded, "os", types.SimpleNamespace(fstat=lambda _: empty, pread=os.pread))
    for seed in range(2):
        (path := tmp_path / f"{seed}.jpg").write_bytes(encoded(noise(SIZE, seed=seed)))
        assert_kept(lambda path=path: Image.open(path).convert("RGB"), hits=0)


@pytest.mark.parametrize("data", [encoded(noise((32, 32))), encoded(noise(SIZE), "BMP")], ids=len)
def test_cheap_decoding_is_left_alone(decode_cache, data):
    assert_kept(lambda: Image.open(io.BytesIO(data)).convert("RGB"), hits=0)


def test_nothing_is_kept_of_images_seen_once_or_without_spare_memory(decode_cache):
    files = [encoded(noise(SIZE, seed=seed)) for seed in range(5)]
    for data in files:
        Image.open(io.BytesIO(data)).load()
    decode_cache.memory.spare_bytes = decode_cache.memory.held_bytes + 1000
    for data in files * 2:
        Image.open(io.BytesIO(data)).load()
    assert decoded.take_counts() == (0, 15)


def test_a_cached_function_may_decode_a_kept_image(decode_cache, tmp_path):
    (path := tmp_path / "image.jpg").write_bytes(FILES["jpeg"]())
    assert_kept(lambda: Image.open(path).convert("RGB"))
    small = rpcloader.cached(lambda path: Image.open(path).resize((100, 100)))
    assert small(str(path)).tobytes() == small(str(path)).tobytes()
    assert (decode_cache.hits, decode_cache.misses) == (1, 1)


@pytest.fixture
def install(decode_cache, monkeypatch):
    def install(name):
        find_owner, names = array_decoders._DECODERS[name]
        owner = find_owner(sys.modules[name])
        for each in names.split():
            monkeypatch.setattr(owner, each, getattr(owner, each))
        array_decoders.install(sys.modules[name])

    return install


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_torchvision(install, tmp_path):
    decode_image = torchvision.io.decode_image  # A user may well have imported it by name.
    install("torchvision.io.image")
    for name in ("jpeg", "png"):
        (path := tmp_path / name).write_bytes(FILES[name]())
        assert_kept(lambda path=path: decode_image(str(path)))
        assert_kept(lambda path=path: decode_image(str(path), mode="GRAY"))
    data = torch.frombuffer(bytearray(FILES["jpeg"]()), dtype=torch.uint8)
    assert_kept(lambda: torchvision.io.decode_jpeg(data))
    if hasattr(torch.jit, "script"):  # torch 2.16 has no TorchScript.
        scripted = torch.jit.script(torchvision.io.decode_png)
        assert torch.equal(scripted(torchvision.io.read_file(str(path))), decode_image(str(path)))


@pytest.mark.libraries
def test_opencv(install, tmp_path):
    import cv2

    install("cv2")
    (path := tmp_path / "image.png").write_bytes(FILES["png"]())
    assert_kept(lambda: cv2.imread(str(path)))
    assert_kept(lambda: cv2.imread(str(path), flags=cv2.IMREAD_UNCHANGED))
    assert_kept(lambda: cv2.imdecode(np.frombuffer(FILES["jpeg"](), np.uint8), cv2.IMREAD_COLOR))
    assert_kept(lambda: cv2.imread(str(tmp_path / "missing.jpg")), hits=0)


@pytest.mark.libraries
def test_a_replaced_imread_does_not_share_opencvs_entries(install, tmp_path, monkeypatch):
    import cv2

    (path := tmp_path / "image.jpg").write_bytes(FILES["jpeg"]())
    own = cv2.imread
    install("cv2")
    assert_kept(lambda: cv2.imread(str(path)))
    monkeypatch.setattr(cv2, "imread", functools.partial(own, flags=cv2.IMREAD_GRAYSCALE))
    install("cv2")
    assert_kept(lambda: cv2.imread(str(path)), hits=0)


def test_a_file_that_is_renamed_over_while_it_is_decoded_is_not_kept(decode_cache, tmp_path):
    (path := tmp_path / "image.jpg").write_bytes(FILES["jpeg"]())
    (newer := tmp_path / "newer.jpg").write_bytes(FILES["grey"]())
    entry = array_decoders._in_file(path, ())
    digest = entry.digest()
    newer.replace(path)
    entry.put(digest, b"note", memoryview(b"the newer file's pixels"))
    path.write_bytes(FILES["jpeg"]())
    assert array_decoders._in_file(path, ()).get(lambda size: memoryview(bytearray(size))) is None


def test_a_module_that_a_path_does_not_fit_is_left_alone(fast_paths, caplog):
    name = "torchcodec.decoders._video_decoder"
    hooks._prepare(name, types.ModuleType(name))
    assert len(caplog.records) == 1 and "no attribute 'VideoDecoder'" in caplog.text


@pytest.mark.libraries
def test_torchcodecs_images(install):
    from torchcodec.decoders import decode_image

    install("torchcodec.decoders._image_decoders")
    for name in ("jpeg", "png"):
        assert_kept(lambda name=name: decode_image(FILES[name]()))


def write_video(path, source="testsrc2", length=40, group=12):
    command = ["ffmpeg", "-nostdin", "-y", "-v", "error", "-f", "lavfi"]
    command += ["-i", f"{source}=size=192x128", "-frames:v", str(length), "-g", str(group)]
    subprocess.run([*command, "-bf", "2", "-pix_fmt", "yuv420p", str(path)], check=True)
    return path


@pytest.fixture
def open_video(decode_cache, monkeypatch):
    from torchcodec.decoders import VideoDecoder, _video_decoder

    reads = "__getitem__", "get_frame_at", "get_frames_at", "get_frames_in_range"
    for name in ("__init__", "__reduce_ex__", *reads):
        monkeypatch.setattr(VideoDecoder, name, getattr(VideoDecoder, name))
    monkeypatch.setattr(VideoDecoder, "_decoder", None, raising=False)
    video_decoder.install(_video_decoder)
    return VideoDecoder


def frames(result):
    return result if isinstance(result, torch.Tensor) else (type(result), vars(result))


CLIPS = [
    lambda video: video[5:30:3],
    lambda video: video.get_frames_at([33, 2, 2, 17]),
    lambda video: video.get_frames_at(indices=torch.tensor([39])),
    lambda video: video.get_frames_at(np.arange(20)[::4]),
    lambda video: video.get_frames_in_range(10, stop=99),
]
SINGLE_FRAMES = [lambda video: video[np.int64(13)], lambda video: video.get_frame_at(24)]


@pytest.mark.libraries
@pytest.mark.parametrize("calls", [CLIPS, SINGLE_FRAMES], ids=["clips", "frames"])
@pytest.mark.parametrize(
    "options", [{}, {"dimension_order": "NHWC"}, {"output_dtype": torch.float32}], ids=str
)
def test_any_clip_hits_once_a_video_has_been_seen_twice(open_video, tmp_path, calls, options):
    path = write_video(tmp_path / "video.mp4")
    assert_kept(lambda: frames(calls[0](open_video(path, **options))))
    for call in calls[1:]:
        assert_kept(lambda call=call: frames(call(open_video(str(path), **options))), hits=4)
    assert_kept(lambda: frames(open_video(path, **options)[-1]), hits=0)
    with pytest.raises(IndexError):
        open_video(path, **options)[40]


@pytest.mark.libraries
def test_videos_from_handles_and_bytes_with_approximate_seeks(open_video, tmp_path):
    import fsspec

    path = write_video(tmp_path / "video.mkv")
    with fsspec.open(path) as handle, open(path, "rb") as file:
        video = open_video(handle, seek_mode="approximate")
        assert_kept(lambda: frames(video.get_frames_at([3, 4, 5])))
        video = open_video(file, seek_mode="approximate")
        assert_kept(lambda: frames(video.get_frames_at([4, 5])), hits=4)
        assert_kept(lambda: frames(video.get_frames_at([6])))
    assert_kept(lambda: open_video(path.read_bytes())[2:6])


def assert_same_despite_damage(read, folder, parts):
    """Damages a video at one place after another, `1 / parts` of its length apart."""
    whole, draws = write_video(folder / "video.mp4").read_bytes(), np.random.default_rng(0)
    for at in range(len(whole) // 3, len(whole) - 3000, len(whole) // parts):
        data = whole[:at] + draws.bytes(40) + whole[at + 40 :]
        with switch.suspended():
            expected = list(read(data))
        assert [list(read(data)) == expected for _ in range(2)] == [True, True]
    assert decoded.take_counts()[0] > 50 and switch.is_on(video_decoder.PATH)


@pytest.mark.libraries
@pytest.mark.parametrize("reopens", [True, False])
def test_a_damaged_video_gives_the_clips_that_it_would_have(open_video, tmp_path, reopens):
    """What a decoder paints over the damage depends on which frames it has decoded before."""

    def clips(data):
        video = None
        for start in (0, 9, 3, 27, 30, 12, 21, 6, 15, 24, 18):
            try:
                video = open_video(data) if reopens or video is None else video
                yield described(video[start : start + 8])
            except RuntimeError as error:
                yield str(error)

    assert_same_despite_damage(clips, tmp_path, 16)


@pytest.mark.libraries
def test_damage_after_a_hit_is_hidden_as_it_would_have_been(open_video, tmp_path, monkeypatch):
    """The video has several stretches, of which the sound ones come from the cache."""
    monkeypatch.setattr(video_decoder, "_STRETCH_FRAMES", 12)

    def reads(data):
        for starts in (range(0, 40, 4), (36, 0, 24, 4, 12, 28, 8, 16), (8, 12, 32, 20, 0, 24)):
            video = open_video(data)
            for start in starts:
                try:
                    yield described(video[start : start + 4])
                    yield described(video.get_frame_played_at(start / 25).data) if start % 8 else 0
                except RuntimeError as error:
                    yield str(error)

    assert_same_despite_damage(reads, tmp_path, 24)


@pytest.mark.libraries
def test_damage_that_shows_only_after_a_long_read_is_found(open_video, tmp_path, monkeypatch):
    """The damage is in the first frames of the last stretch, which begins at a key frame."""
    monkeypatch.setattr(video_decoder, "_STRETCH_FRAMES", 32)
    path = write_video(tmp_path / "video.mp4", length=288, group=16)
    command = ["ffprobe", "-v", "error", "-show_entries", "packet=pos,size", "-of", "json", path]
    packets, whole = json.loads(subprocess.check_output(command))["packets"], path.read_bytes()

    def clip(data, start, stop):
        try:
            return described(open_video(data)[start:stop])
        except RuntimeError as error:
            return str(error)

    for packet in packets[257:264]:
        at = int(packet["pos"]) + int(packet["size"]) // 2
        data = whole[:at] + np.random.default_rng(0).bytes(8) + whole[at + 8 :]
        with switch.suspended():
            expected = clip(data, 238, 272)
        for start in (224, 256) * 2:  # This has the last two stretches kept.
            clip(data, start, start + 1)
        assert clip(data, 238, 272) == expected
    assert_kept(lambda: clip(whole, 238, 272))


@pytest.mark.libraries
def test_a_path_that_climbs_out_of_a_symbolic_link(open_video, tmp_path):
    (tmp_path / "far" / "inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "far" / "inner")
    write_video(tmp_path / "far" / "video.mp4", "smptebars")
    near = write_video(tmp_path / "video.mp4")
    assert_kept(lambda: open_video(near)[:4])
    assert_kept(lambda: open_video(f"{tmp_path}/link/../video.mp4")[:4])


@pytest.mark.libraries
def test_a_subclass_of_the_video_decoder_runs_as_written(open_video, tmp_path):
    @dataclasses.dataclass
    class Unhashable(open_video):
        path: object

        def __post_init__(self):
            super().__init__(self.path)

    path = write_video(tmp_path / "video.mp4")
    assert_kept(lambda: Unhashable(path)[:4], hits=0)


@pytest.mark.libraries
def test_a_video_decoder_with_a_patched_constructor_is_left_alone(monkeypatch):
    from torchcodec.decoders import VideoDecoder, _video_decoder

    patch = functools.partialmethod(VideoDecoder.__init__, dimension_order="NHWC")
    monkeypatch.setattr(VideoDecoder, "__init__", patch)
    monkeypatch.setattr(VideoDecoder, "_decoder", None, raising=False)
    video_decoder.install(_video_decoder)
    assert vars(VideoDecoder)["__init__"] is patch


@pytest.mark.libraries
def test_a_rewritten_video_is_decoded_again(open_video, tmp_path):
    path = write_video(tmp_path / "video.mp4")
    assert_kept(lambda: open_video(path)[:4])
    times = path.stat().st_atime_ns, path.stat().st_mtime_ns
    path.write_bytes(write_video(tmp_path / "other.mp4", "smptebars").read_bytes())
    os.utime(path, ns=times)
    assert_kept(lambda: open_video(path)[:4])


@pytest.mark.libraries
def test_a_video_that_is_opened_late_is_the_one_that_was_asked_for(open_video, tmp_path):
    path = write_video(tmp_path / "video.mp4")
    assert_kept(lambda: open_video(path)[:4])
    with switch.suspended():
        theirs = open_video(path)
    ours = open_video(path)
    assert "_decoder" not in vars(ours) and (len(ours), ours.metadata) == (40, theirs.metadata)
    write_video(tmp_path / "other.mp4", "smptebars").replace(path)
    for call in (lambda video: video[3:9], lambda video: video.get_frame_played_at(0.5)):
        assert described(frames(call(ours))) == described(frames(call(theirs)))


@pytest.mark.libraries
def test_a_video_that_is_opened_late_keeps_the_callers_attributes(open_video, tmp_path):
    path = write_video(tmp_path / "video.mp4")
    assert_kept(lambda: open_video(path)[:4])
    video = open_video(path)
    metadata = video.metadata
    metadata.path, metadata.average_fps_from_header = path, 50.0  # Hugging Face sets the path.
    video.get_frame_played_at(0.5)
    assert video.metadata is metadata


@pytest.mark.libraries
def test_a_video_that_is_yet_to_be_opened_can_be_copied(open_video, tmp_path):
    path = write_video(tmp_path / "video.mp4")
    assert_kept(lambda: open_video(path)[:4])
    assert_kept(lambda: copy.copy(open_video(path))[:4], hits=0)


@pytest.mark.libraries
def test_arguments_that_torchcodec_refuses_do_not_hit(open_video, tmp_path):
    path = write_video(tmp_path / "video.mp4")
    assert_kept(lambda: open_video(path)[3])
    assert_kept(lambda: open_video(path, stream_index=None, transforms=None)[3], hits=4)
    for name in ("seek_mode", "dimension_order", "num_ffmpeg_threads"):
        with pytest.raises(ValueError, match="None"):
            open_video(path, **{name: None})
    for index in (torch.tensor(3), np.array(3)):
        with pytest.raises(TypeError, match="Unsupported key type"):
            open_video(path)[index]


@pytest.mark.libraries
def test_unusual_calls_end_as_they_do_without_the_cache(open_video, tmp_path):
    path = write_video(tmp_path / "video.mp4")
    assert_kept(lambda: open_video(path)[3])
    assert_kept(lambda: open_video(path)[3:5])
    arrays = [np.array([1, 2], dtype) for dtype in ("u1", "u2", "i4", "i8", "u8", ">i8", "f8", "O")]
    arrays += [np.arange(4)[::-1], np.arange(1)[::-1], np.arange(4)[::2], torch.arange(4)[::2]]
    arrays += [np.ma.array([1, 2]), np.zeros(2, "i1,i8")["f1"], array.array("q", [1, 2])]
    arrays += [torch.tensor([1, 2], dtype=dtype) for dtype in (torch.uint8, torch.uint16)]
    arrays += [torch.tensor([1, 2]).to_sparse(), torch.tensor([1, 2], device="meta"), (1, 2)]
    numbers = [np.uint64(3), np.int8(3), np.array(3), np.array(3, "O"), torch.tensor(3), True, 3.0]
    calls = [methodcaller("get_frames_at", each) for each in arrays + numbers]
    calls += [methodcaller(name, n) for name in ("get_frame_at", "__getitem__") for n in numbers]
    calls += [
        methodcaller("get_frame_at", 3, 4),
        methodcaller("get_frame_at", 3, index=4),
        methodcaller("get_frame_at", 3, step=1),
        methodcaller("get_frames_at", [3], step=1),
        methodcaller("get_frames_in_range", 3),
        methodcaller("get_frames_in_range", 3, 5, 1, 1),
        methodcaller("get_frames_in_range", 3, 5, 1, step=2),
    ]

    def outcome(call=len, *args, **options):
        try:
            result = call(open_video(*args or [path], **options))
        except Exception as error:
            return type(error), str(error)
        return result if call is len else described(frames(result))

    def outcomes():
        made = [outcome(device=0), outcome(device=""), outcome(len, path, source=path)]
        made += [outcome(num_ffmpeg_threads=each) for each in (1, 1, 1, 1.0, True, "1")]
        return dict(enumerate(made)) | {repr(call): outcome(call) for call in calls}

    with switch.suspended():
        expected = outcomes()
    assert outcomes() == expected
