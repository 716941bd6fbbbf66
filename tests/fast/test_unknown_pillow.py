"""With a Pillow whose insides have changed, a fast path switches itself off and says so once."""

import io

import pytest
from PIL import Image, ImageFile, JpegImagePlugin, PngImagePlugin
from torchvision import transforms

from rpcloader.fast import decoded, hooks, pillow_decoder, pixels, switch
from tests.fast.pictures import described, encoded, noise


def removed(*_):
    raise AttributeError("this Pillow has no such thing")


def assert_pillows_own(make, caplog):
    with switch.suspended():
        expected = described(make())
    assert [described(make()) for _ in range(4)] == [expected] * 4
    assert len(caplog.records) == 1 and "is switched off" in caplog.text


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (pillow_decoder, "_is_one_tile", removed),
        (pixels, "_mapped", removed),
        (pixels, "copy_in", lambda data, mode, size: Image.new(mode, size).im),
    ],
)
@pytest.mark.parametrize(("plugin", "form"), [(JpegImagePlugin, "JPEG"), (PngImagePlugin, "PNG")])
def test_decoding(decode_cache, monkeypatch, caplog, plugin, form, owner, name, replacement):
    kind = getattr(plugin, f"{form.title()}ImageFile")
    monkeypatch.setattr(kind, "load", ImageFile.ImageFile.load)
    monkeypatch.setattr(owner, name, replacement)
    hooks._prepare(plugin.__name__, plugin)
    data = encoded(noise((300, 200)), form)
    assert_pillows_own(lambda: Image.open(io.BytesIO(data)).convert("RGB"), caplog)
    assert decoded.take_counts() == (0, 0)


def test_a_format_with_a_load_of_its_own(fast_paths, monkeypatch, caplog):
    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load", Image.Image.load)
    pillow_decoder.install(PngImagePlugin)
    assert PngImagePlugin.PngImageFile.load is Image.Image.load
    assert "is switched off" in caplog.text


@pytest.mark.parametrize(
    "step",
    [transforms.Resize(70), transforms.Compose([transforms.CenterCrop(70), transforms.ToTensor()])],
    ids=["resize", "table"],
)
def test_transforms(fast_paths, monkeypatch, caplog, step):
    monkeypatch.setattr(pixels, "_mapped", removed)
    assert_pillows_own(lambda: step(noise((100, 100))), caplog)
    assert "no such thing" in caplog.text
