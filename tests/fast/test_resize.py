"""The resize gives Pillow's very bits. `make test-libraries` runs this on an older Pillow too."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from rpcloader.fast import resize, switch
from tests.fast.pictures import described, noise

FILTERS = [Image.BILINEAR, Image.BICUBIC, Image.LANCZOS, Image.BOX, Image.HAMMING]
SIZES = st.tuples(st.integers(1, 300), st.integers(1, 300))


def by_pillow(image, *args, **kwargs):
    with switch.suspended():
        return image.resize(*args, **kwargs)


@st.composite
def boxes(draw, size):
    edges = st.integers if draw(st.booleans()) else st.floats
    left, top = (draw(edges(0, side - 1)) for side in size)
    right, bottom = (
        draw(edges(int(at) + 1, side)) for at, side in zip((left, top), size, strict=True)
    )
    return left, top, right, bottom


def test_any_shape_mode_filter_and_box(fast_paths, kernel_calls):
    @settings(max_examples=600)
    @given(
        old=st.tuples(st.integers(30, 400), st.integers(30, 400)),
        new=SIZES,
        mode=st.sampled_from(["RGB", "RGB", "L", "RGBA", "CMYK", "YCbCr", "LA"]),
        kind=st.sampled_from([*FILTERS, None, Image.NEAREST]),
        data=st.data(),
    )
    def check(old, new, mode, kind, data):
        image, box = noise(old, mode), data.draw(st.none() | boxes(old))
        assert described(image.resize(new, kind, box)) == described(
            by_pillow(image, new, kind, box)
        )

    check()
    assert switch.is_on(resize.PATH) and kernel_calls["down"] > 600


@pytest.mark.parametrize("kind", FILTERS)
def test_sizes_around_the_change_in_the_order_of_passes(fast_paths, kernel_calls, kind):
    image = noise((120, 130))
    sizes = [(120 - less, 130 - 2 * less + off) for less in (-9, 0, 1, 40) for off in (-1, 0, 1)]
    for size in [*sizes, (224, 224), (1, 1), (1000, 3)]:
        assert described(image.resize(size, kind)) == described(by_pillow(image, size, kind)), size
    assert switch.is_on(resize.PATH) and kernel_calls["down"] > len(sizes)


def test_a_large_photograph(fast_paths, kernel_calls):
    image = noise((3000, 2000))
    assert described(image.resize((341, 256))) == described(by_pillow(image, (341, 256)))
    assert switch.is_on(resize.PATH) and kernel_calls["down"]


@pytest.mark.parametrize(
    "args", [((0, 5),), ((5.0, 5),), ((5, 5), 99), ((5, 5), 2, (0, 0, 200, 5)), (5,), ((5,),)]
)
def test_errors_are_pillows(fast_paths, args):
    with pytest.raises((ValueError, TypeError)) as theirs:
        by_pillow(noise((100, 100)), *args)
    with pytest.raises(theirs.type) as ours:
        noise((100, 100)).resize(*args)
    assert str(ours.value) == str(theirs.value)


@pytest.mark.parametrize("least_width", [0, 100], ids=["everywhere", "only on real images"])
def test_a_pillow_that_resizes_otherwise_switches_the_path_off(
    fast_paths, monkeypatch, caplog, least_width
):
    own = resize._own_resize

    def brighter(image, *args):
        result = own(image, *args)
        return result.point(lambda value: value + 1) if image.width > least_width else result

    monkeypatch.setattr(resize, "_own_resize", brighter)
    image = noise((200, 100))
    for _ in range(2):
        assert image.resize((50, 60)).tobytes() == brighter(image, (50, 60)).tobytes()
    assert [record.getMessage()[:52] for record in caplog.records] == [
        "the fast path for Pillow's resize is switched off, a"
    ]
