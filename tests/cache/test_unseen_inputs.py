"""A result is not kept if the call took an input that has no stamp, unless it has a version."""

import ctypes
import functools
import os
import pkgutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.io import read_image

from rpcloader import RpcLoaderWarning, cached
from tests.cache.files import native_read, rewrite


def beside_a_named_file(folder):
    image = folder / "image"
    return lambda path: native_read(path)[:0] + native_read(f"{folder}/data"), image


def beside_a_file_that_python_reads_in_part(folder):
    def read(path):
        with open(path, "rb", buffering=2) as file:
            return file.read(1)[:0] + native_read(f"{folder}/data")

    return read, folder / "image"


def in_another_thread(folder):
    def read():
        with ThreadPoolExecutor(1) as threads:
            return threads.submit(native_read, f"{folder}/data").result()

    return (read,)


def picked_from_a_list(folder):
    paths = [f"{folder}/image"] * 999 + [f"{folder}/data"]
    return lambda index: native_read(paths[index]), 999


def remembered(folder):
    table = functools.cache(lambda: (folder / "data").read_bytes())
    table()
    return (lambda: table(),)


UNSEEN = {
    "under a computed name": lambda folder: (lambda root: native_read(f"{root}/data"), folder),
    "beside a named file": beside_a_named_file,
    "beside a file that Python reads in part": beside_a_file_that_python_reads_in_part,
    "in another thread": in_another_thread,
    "picked from a list": picked_from_a_list,
    "by a process": lambda folder: (lambda: subprocess.check_output(["cat", f"{folder}/data"]),),
    "remembered": remembered,
    "through a stat of its own": lambda folder: (
        lambda look=os.stat: b"old"[: look(f"{folder}/data").st_size],
    ),
    "through a listing's entry": lambda folder: (
        lambda: b"old"[: min(entry.stat().st_size for entry in os.scandir(folder))],
    ),
    "through eval": lambda folder: (lambda: eval("b'old'"),),
    "through a library's lookup": lambda folder: (
        lambda: pkgutil.resolve_name("tests.cache.toys:OFFSET") * b"" + b"old",
    ),
    "through sys.modules": lambda folder: (lambda: sys.modules["os"].fsencode("old"),),
}


@pytest.mark.parametrize("name", UNSEEN)
def test_only_a_version_gets_the_result_kept_and_one_warning_says_so(cache, tmp_path, name):
    (tmp_path / "data").write_bytes(b"old")
    (tmp_path / "image").write_bytes(b"x" * 50)
    function, *args = UNSEEN[name](tmp_path)
    with pytest.warns(RpcLoaderWarning, match="could go unnoticed.*version=") as caught:
        assert [cached(function)(*args) for _ in range(3)] == [b"old"] * 3
    assert (cache.hits, len(caught)) == (0, 1)
    assert [cached(function, version=each)(*args) for each in (1, 1, 2)] == [b"old"] * 3
    assert cache.hits == 1


def test_a_version_does_not_excuse_the_files_that_can_be_seen(cache, tmp_path):
    (path := tmp_path / "data").write_bytes(b"old" * 100)
    function = cached(native_read, version="1")
    assert function(path) == function(path) and cache.hits == 1
    rewrite(path, b"new" * 100)
    assert function(path).startswith(b"new")


@pytest.fixture
def counter():
    """The address of a server that answers each byte with the count of those so far."""

    def serve(listener):
        count = 0
        with listener.accept()[0] as connection:
            while os.read(connection.fileno(), 1):
                connection.sendall(bytes([count := count + 1]))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        server = threading.Thread(target=serve, args=(listener,))
        server.start()
        yield listener.getsockname()
        server.join()


def native_ask(fd):
    answer = ctypes.create_string_buffer(1)
    os.write(fd, b"?")
    ctypes.CDLL(None).recv(fd, answer, 1, 0)
    return answer.raw[0]


def test_a_connection_that_native_code_keeps_open_is_seen(cache, counter):
    with socket.create_connection(counter) as connection, pytest.warns(match="used a socket"):
        answers = [cached(native_ask)(connection.fileno()) for _ in range(3)]
    assert answers == [1, 2, 3]


def test_a_new_connection_is_seen(cache, counter):
    with pytest.warns(RpcLoaderWarning, match="used a socket"):
        cached(lambda: socket.create_connection(counter).close())()


def save_image(path, pixels):
    Image.fromarray(pixels).save(path, exif=b"Exif\0\0" + bytes(20_000))


def with_pillow(path):
    with Image.open(path) as image:
        return np.array(image)


def with_opencv(path):
    return pytest.importorskip("cv2").imread(str(path))


FORMATS = [
    ("jpg", save_image, with_pillow),
    ("png", save_image, with_pillow),
    ("webp", save_image, with_pillow),
    ("tif", lambda path, x: Image.fromarray(x).save(path, compression="tiff_lzw"), with_pillow),
    ("png", save_image, lambda path: read_image(str(path))),
    ("npy", np.save, np.load),
    ("npz", np.savez_compressed, lambda path: np.load(path)["arr_0"]),
    ("pt", lambda path, x: torch.save(torch.from_numpy(x), path), torch.load),
    ("raw", Path.write_bytes, lambda path: np.fromfile(path, "u1")),
    pytest.param("jpg", save_image, with_opencv, marks=pytest.mark.libraries),
    pytest.param("png", save_image, with_opencv, marks=pytest.mark.libraries),
]


@pytest.mark.filterwarnings("ignore:The image decoding")
@pytest.mark.parametrize(("suffix", "save", "load"), FORMATS)
def test_the_usual_decoders_need_no_version(cache, tmp_path, suffix, save, load):
    sizes = range(1, 200, 13)
    for size in sizes:
        path = tmp_path / f"{size}.{suffix}"
        save(path, np.random.default_rng(size).integers(0, 255, (size, size, 3), np.uint8))
        assert np.array_equal(cached(load)(path), cached(load)(path))
    assert cache.hits == len(sizes)


@pytest.mark.libraries
def test_opencv_is_seen_to_read_a_file_under_any_name(cache, tmp_path):
    cv2 = pytest.importorskip("cv2")
    path, by_name = str(tmp_path / "0.png"), cached(cv2.imread)
    by_index = cached(lambda index: cv2.imread(f"{tmp_path}/{index}.png"))
    Path(path).touch()
    for value in (1, 2):
        rewrite(Path(path), cv2.imencode(".png", np.full((2, 2), value, np.uint8))[1].tobytes())
        for _ in range(2):
            assert by_name(path).max() == by_index(0).max() == value
    assert cache.hits == 4
