import collections

import pytest
from PIL import Image, JpegImagePlugin, PngImagePlugin
from torchvision.transforms import transforms
from torchvision.transforms.v2 import _container

from rpcloader.fast import decoded, machine_code, pillow_decoder, pipeline, resize, switch, tables
from tests.cache.conftest import cache, new_store  # noqa: F401


@pytest.fixture
def kernel_calls(monkeypatch):
    """Counts the calls of each kernel, so that a test can't pass on the library's own code."""
    assert machine_code.is_ready()
    calls = collections.Counter()
    for name, kernel in dict(machine_code.kernels).items():

        def counted(*args, name=name, kernel=kernel):
            calls[name.rstrip("124")] += 1
            return kernel(*args)

        monkeypatch.setitem(machine_code.kernels, name, counted)
    return calls


@pytest.fixture
def fast_paths(monkeypatch, kernel_calls):
    """Puts the paths into this process's Pillow and torchvision, as a worker does."""
    monkeypatch.setattr(switch, "_switched_off", set())
    monkeypatch.setattr(tables, "_tables", {})
    resize._proven.cache_clear()
    for owner, name, path, module in [
        (Image.Image, "resize", resize, Image),
        (JpegImagePlugin.JpegImageFile, "load", pillow_decoder, JpegImagePlugin),
        (PngImagePlugin.PngImageFile, "load", pillow_decoder, PngImagePlugin),
        (transforms.Compose, "__call__", pipeline, transforms),
        (_container.Compose, "forward", pipeline, _container),
    ]:
        monkeypatch.setattr(owner, name, getattr(owner, name))
        path.install(module)


@pytest.fixture
def decode_cache(cache, fast_paths):  # noqa: F811
    cache.memory.spare_bytes = cache.memory.allowed_bytes
    decoded.take_counts()
    return cache
