import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import skimage.data
from hypothesis import given, settings
from hypothesis import strategies as st

from rpcloader.net.messages import HeldResult, Part, ProtocolError
from rpcloader.payload.buffers.palette import (
    ESCAPE,
    MAX_PAUSE_BATCHES,
    PaletteEncoder,
    check_layout,
    coded_size,
    decode,
    decoded_size,
)
from rpcloader.trainer.io.data_connection import sizes_of

FORMATS = ["float16", "bfloat16", "float32", "float64"]
CHANNELS_LAST = (0, 2, 3, 1)


class Allocator:
    """Hands out dirty memory, as a reused buffer is, and counts the calls."""

    def __init__(self):
        self.calls = 0

    def __call__(self, size):
        self.calls += 1
        return np.full(size, 0xAB, np.uint8)


def as_bytes(array):
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def as_bits(array, float_format):
    if float_format == "bfloat16":
        return (array.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    converted = array.astype(float_format)
    return converted.view(f"u{converted.itemsize}")


def encode(encoder, array, allocate=None):
    return encoder.encode(as_bytes(array), array.itemsize, array.shape, allocate or Allocator())


def decoded(layout, coded):
    out = np.full(decoded_size(layout), 0xCD, np.uint8)
    decode(layout, coded, out)
    return out


def assert_round_trip(encoder, array, has_strays=False):
    allocate = Allocator()
    result = encode(encoder, array, allocate)
    assert result is not None
    layout, coded = result
    assert allocate.calls <= 2 if has_strays else (allocate.calls, layout[4]) == (1, 0)
    assert coded.size == coded_size(layout)
    assert np.array_equal(decoded(layout, coded), as_bytes(array))
    return layout


def normalise(pixels):
    mean = np.float32([0.485, 0.456, 0.406]).reshape(3, 1, 1)
    deviation = np.float32([0.229, 0.224, 0.225]).reshape(3, 1, 1)
    return (pixels.astype(np.float32) / 255 - mean) / deviation


def random_images(seed, shape=(4, 3, 64, 64), levels=256):
    return normalise(np.random.default_rng(seed).integers(levels, size=shape))


@pytest.fixture(scope="module")
def photographs():
    sources = [skimage.data.astronaut(), skimage.data.coffee(), skimage.data.chelsea()]
    crops = [
        source[offset : offset + 224, offset : offset + 224]
        for offset in (0, 20, 40, 60)
        for source in sources
    ]
    return normalise(np.stack(crops).transpose(0, 3, 1, 2))


@st.composite
def image_batches(draw):
    """Draw a batch, as bit patterns, with at most 256 values per channel."""
    shape = (draw(st.integers(2, 6)), 3, draw(st.integers(56, 65)), draw(st.integers(56, 65)))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    # Four levels are left for the special values below.
    images = normalise(rng.integers(draw(st.sampled_from([1, 2, 100, 252])), size=shape))
    images *= draw(st.sampled_from([1, 0.5, -3]))
    if draw(st.booleans()):
        images[0] = images[0, :, :1, :1]
    images[..., : draw(st.integers(0, 50))] = 0.0
    for special in draw(st.sets(st.sampled_from([-0.0, np.inf]))):
        images.flat[rng.integers(images.size, size=3)] = special
    bits = as_bits(images, draw(st.sampled_from(FORMATS)))
    if draw(st.booleans()):
        nan_with_payload = np.iinfo(bits.dtype).max - draw(st.integers(0, 63))
        bits.flat[rng.integers(bits.size)] = nan_with_payload
    return bits.transpose(CHANNELS_LAST) if draw(st.booleans()) else bits


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(image_batches(), min_size=1, max_size=5))
def test_successive_batches_round_trip_exactly(batches):
    encoder = PaletteEncoder()
    for batch in batches:
        assert_round_trip(encoder, batch)


@pytest.mark.parametrize("float_format", FORMATS)
@pytest.mark.parametrize("side", [224, 223])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), CHANNELS_LAST])
def test_photographs_take_one_byte_an_element(photographs, float_format, side, order):
    batch = as_bits(photographs[..., :side, :side], float_format).transpose(order)
    layout = assert_round_trip(PaletteEncoder(), batch)
    assert coded_size(layout) < 1.01 * batch.size


@pytest.mark.parametrize(
    ("arrange", "channels"),
    [
        pytest.param(lambda batch: batch[0], 3, id="CHW"),
        pytest.param(lambda batch: batch[:3], 3, id="three images"),
        pytest.param(lambda batch: batch[:, 0], 1, id="NHW"),
        pytest.param(lambda batch: batch[:, :1], 1, id="N1HW"),
        pytest.param(lambda batch: batch.reshape(3, 4, 3, 224, 224), 3, id="NTCHW"),
        pytest.param(lambda batch: batch.reshape(3, 4, 3, 224, 224).swapaxes(1, 2), 3, id="NCTHW"),
    ],
)
def test_channel_axis_is_found(photographs, arrange, channels):
    assert assert_round_trip(PaletteEncoder(), arrange(photographs))[2] == channels


@pytest.mark.parametrize("float_format", FORMATS)
@pytest.mark.parametrize("shape", [(4, 3, 64, 64), (2, 16, 3, 32, 32), (64, 1024)])
def test_noise_is_declined_before_allocating(float_format, shape):
    noise = as_bits(np.random.default_rng(0).standard_normal(shape), float_format)
    allocate = Allocator()
    assert encode(PaletteEncoder(), noise, allocate) is None
    assert allocate.calls == 0


@pytest.mark.parametrize("shape", [(), (0, 3, 8, 8), (8, 128)])
def test_small_tensors_are_declined(shape):
    assert encode(PaletteEncoder(), np.zeros(shape, np.float32)) is None


@pytest.mark.parametrize("float_format", ["float16", "float32", "float64"])
def test_one_flipped_bit_is_never_lost(float_format):
    encoder = PaletteEncoder()
    batch = as_bits(random_images(0, levels=100), float_format)
    for bit in range(8 * batch.itemsize):
        changed = batch.copy()
        changed[-1, -1, -1, -1] ^= batch.dtype.type(1 << bit)
        assert_round_trip(encoder, changed)


def test_values_of_earlier_batches_do_not_crowd_out_new_ones():
    encoder = PaletteEncoder()
    batch = random_images(0)
    assert_round_trip(encoder, batch)
    assert_round_trip(encoder, np.where(batch == batch.max(), np.float32(9), batch))


def with_a_257th_value(batch):
    spoiled = batch.copy()
    spoiled[-1, -1, -1, -1] = 99
    return spoiled


@pytest.mark.parametrize("drift", [0, 0.001], ids=["same values", "changing values"])
def test_tables_that_overflow_late_are_retried_rarely_and_forgiven(drift):
    encoder, allocate = PaletteEncoder(), Allocator()
    good = random_images(0)
    for step in range(200):
        assert encode(encoder, with_a_257th_value(good + step * drift), allocate)
    assert 1 <= allocate.calls - 200 <= 10
    assert any(encode(encoder, good)[0][4] == 0 for _ in range(MAX_PAUSE_BATCHES + 1))
    assert_round_trip(encoder, good)


def test_a_tensor_with_strays_does_not_pause_its_neighbour():
    encoder = PaletteEncoder()
    good, spoiled = random_images(0), with_a_257th_value(random_images(1) + 10)
    for _ in range(10):
        assert_round_trip(encoder, good)
        assert_round_trip(encoder, spoiled, has_strays=True)


def erased(batch, fill):
    """A quarter of the images lose a fifth of their area, a little more than RandomErasing's."""
    batch = batch.copy()
    patches = batch[::4, :, 50:150, 70:170]
    patches[:] = fill(patches.shape)
    return batch


SPOILERS = {
    "erased to zero": lambda batch: erased(batch, np.zeros),
    "erased to noise": lambda batch: erased(batch, np.random.default_rng(0).standard_normal),
    "padded": lambda batch: np.pad(batch, [(0, 0), (0, 0), (0, 97), (0, 64)]),
}


@pytest.mark.parametrize("spoiler", SPOILERS)
@pytest.mark.parametrize("order", [(0, 1, 2, 3), CHANNELS_LAST])
def test_erased_and_padded_photographs_take_under_a_third(photographs, spoiler, order):
    encoder, batch = PaletteEncoder(), SPOILERS[spoiler](photographs).transpose(order)
    for _ in range(2):
        layout = assert_round_trip(encoder, batch, has_strays=True)
        assert layout[4] and 3 * coded_size(layout) < batch.nbytes


@settings(max_examples=40)
@given(st.lists(st.tuples(image_batches(), st.floats(0, 1), st.booleans()), max_size=3))
def test_any_share_of_strays_round_trips_exactly_or_is_declined(cases):
    encoder, rng = PaletteEncoder(), np.random.default_rng(0)
    for batch, share, is_scattered in cases:
        batch, count = batch.copy(), int(share**2 * batch.size)
        places = rng.permutation(batch.size)[:count] if is_scattered else slice(count)
        batch.flat[places] = rng.integers(np.iinfo(batch.dtype).max, size=count, dtype=batch.dtype)
        result = encode(encoder, batch)
        assert result or count > 0.05 * batch.size
        if result:
            assert np.array_equal(decoded(*result), as_bytes(batch))


@pytest.mark.parametrize("escapes", [0, 99, 100, 101, 40_000])
def test_strays_that_do_not_match_the_codes_decode_safely(escapes):
    layout = (4, 1, 1, 40_001, 100)
    codes = np.zeros(40_001, np.uint8)
    codes[:escapes] = ESCAPE
    strays = np.arange(1, 101, dtype=np.uint32)
    values = decoded(layout, np.concatenate([np.zeros(1024, np.uint8), codes, as_bytes(strays)]))
    assert np.array_equal(np.trim_zeros(values.view(np.uint32), "b"), strays[:escapes])


def test_encoder_memory_is_bounded():
    encoder, batch = PaletteEncoder(), random_images(0)
    tracemalloc.start()
    try:
        for offset in range(40):
            assert encode(encoder, batch + offset) is not None
        held_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held_bytes < 3 * 2**20


def test_unused_table_entries_carry_no_old_memory():
    _, coded = encode(PaletteEncoder(), np.zeros((4, 3, 64, 64), np.float32))
    assert not coded.any()


@pytest.mark.parametrize("itemsize", [2, 4, 8])
@pytest.mark.parametrize(
    "grid",
    [
        (1, 1, 2_200_002),
        (300_001, 3, 1),
        (300_002, 4, 1),
        (5001, 3, 54),
        (7, 16, 301),
        (9, 2, 4097),
    ],
)
def test_any_coded_bytes_decode_to_their_table_entries(itemsize, grid):
    layout, channels = (itemsize, *grid, 0), grid[1]
    coded = np.random.default_rng(0).integers(256, size=coded_size(layout), dtype=np.uint8)
    table_bytes, codes = np.split(coded, [channels * 256 * itemsize])
    tables = table_bytes.view(f"u{itemsize}").reshape(channels, 256)
    expected = tables[np.arange(channels)[:, np.newaxis], codes.reshape(grid)]
    assert np.array_equal(decoded(layout, coded), as_bytes(expected))


def test_threads_decode_at_once(photographs):
    batches = [photographs * scale for scale in (1, 2, 3, 4)]
    results = [encode(PaletteEncoder(), batch) for batch in batches]
    with ThreadPoolExecutor(len(batches)) as threads:
        outputs = list(threads.map(lambda result: decoded(*result), results))
    for batch, output in zip(batches, outputs, strict=True):
        assert np.array_equal(output, as_bytes(batch))


@pytest.mark.parametrize(
    "layout",
    [
        (4, 32, 3, 4096),
        (3, 32, 3, 4096, 0),
        (4, 0, 3, 4096, 0),
        (4, -32, 3, -4096, 0),
        (4, 32.0, 3, 4096, 0),
        (4, 32, 17, 4096, 0),
        (4, 1, 3, 4, 0),
        (4, 32, 3, 4096, -1),
        (4, 32, 3, 4096, 32 * 3 * 2048),
    ],
)
def test_foreign_layouts_are_refused(layout):
    with pytest.raises(ValueError, match="palette layout"):
        check_layout(layout)


def test_buffers_of_the_wrong_size_are_refused():
    batch = random_images(0)
    layout, coded = encode(PaletteEncoder(), batch)
    with pytest.raises(ValueError, match="decodes"):
        decode(layout, coded[:-1], np.empty(batch.nbytes, np.uint8))
    with pytest.raises(ValueError, match="decodes"):
        decode(layout, coded, np.empty(batch.nbytes + 8, np.uint8))
    with pytest.raises(ValueError, match="do not hold"):
        PaletteEncoder().encode(as_bytes(batch), 2, batch.shape, Allocator())


def test_the_strays_that_a_node_announces_must_be_in_the_size_that_it_announces():
    layout = (4, 32, 3, 4096, 1000)
    size = coded_size(layout)
    assert sizes_of(HeldResult(b"", 0, [Part(size, layout)]), False) == (decoded_size(layout), size)
    with pytest.raises(ProtocolError, match="not of the size announced"):
        sizes_of(HeldResult(b"", 0, [Part(size - 4, layout)]), False)
