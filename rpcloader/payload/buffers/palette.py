"""Lossless coding of floating tensors whose channels mostly hold no more than 256 values each.

An image that went through ToTensor and Normalize is such a tensor. Its coded form is a table of
256 values for each channel, then one uint8 code for each element, in memory order. Values are
only ever handled as bit patterns, so NaN payloads and -0.0 survive.

Padding or an erased patch adds values that the tables have no room for. Those elements are strays:
they get the code ESCAPE, and their values follow the codes in full. In a tensor without strays,
ESCAPE is a code like any other.

The encoder screens a small sample, which rejects noise and finds the channel axis. It then codes
every element through a perfect hash that also verifies it, and grows the tables from the misses.
If they overflow, it starts again with the most common values of a larger sample.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
"""A flat, C-contiguous array."""

Layout = tuple[int, ...]
"""itemsize, outer, channels, inner, strays: the data seen as (outer, channels, inner)."""

_Bits = NDArray[np.unsignedinteger[Any]]

TABLE_ENTRIES = 256
ESCAPE = TABLE_ENTRIES - 1
MAX_CHANNELS = 16
MIN_DATA_BYTES = 32 * 1024
MAX_PAUSE_BATCHES = 64

_ITEMSIZES = (2, 4, 8)
_MAX_LEADING_CHANNELS = 4  # A longer first axis is the batch.
_MAX_SOURCES = 8
# The share of strays allowed for each item size. It is cautious, as a sample only estimates it.
_MAX_STRAY_SHARE = {2: 0.15, 4: 0.3, 8: 0.3}

# The places at which a channel is sampled. With this many, even bfloat16 noise shows as noise.
_SAMPLE_FRACTIONS = np.sort(np.random.default_rng(0).random(640))
# The places at which a channel's values are counted. A small channel uses only some of them.
_SURVEY_FRACTIONS = np.sort(np.random.default_rng(2).random(16 * 1024))
_MAX_SURVEY_STEP = 8

# About one multiplier in seven gives 256 values a slot each.
_SLOT_BITS = 14
_ODD_MULTIPLIERS = np.random.default_rng(1).integers(2**64, size=256, dtype=np.uint64) | np.uint64(
    1
)

_ENCODE_PIECE_ELEMENTS = 64 * 1024  # Keeps the scratch arrays in cache.
_DECODE_PIECE_LOOKUPS = 1024 * 1024  # Large, as each piece gives up the GIL twice.
_MIN_PAIRED_ELEMENTS_PER_CHANNEL = 256 * 1024  # Pays for building a table of pairs.
_MIN_ROW_LOOKUPS = 4096  # NumPy is slow over a short last axis.


def coded_size(layout: Layout) -> int:
    """Return the bytes that the tables, the codes and the strays take."""
    itemsize, outer, channels, inner, strays = layout
    return channels * (TABLE_ENTRIES * itemsize + outer * inner) + strays * itemsize


def decoded_size(layout: Layout) -> int:
    """Return the bytes that the tensor takes."""
    return math.prod(layout[:4])


def check_layout(layout: Layout) -> None:
    """Raise ValueError unless the encoder could have chosen `layout`."""
    if len(layout) != 5 or any(type(field) is not int for field in layout):
        raise ValueError(f"palette layout {layout!r} is not five integers")
    itemsize, outer, channels, inner, strays = layout
    if min(outer, channels, inner) < 1 or strays < 0:
        raise ValueError(f"palette layout {layout!r} has an empty axis or a negative count")
    if itemsize not in _ITEMSIZES:
        raise ValueError(f"palette layout {layout!r} has an itemsize other than 2, 4 or 8")
    if channels > MAX_CHANNELS:
        raise ValueError(f"palette layout {layout!r} has more than {MAX_CHANNELS} channels")
    if not pays(layout):
        raise ValueError(f"palette layout {layout!r} saves too little to have been coded")


class PaletteEncoder:
    """Codes one worker's tensors, remembering tables between batches. Not thread-safe."""

    def __init__(self) -> None:
        self._sources: deque[_Source] = deque(maxlen=_MAX_SOURCES)  # Most recently used first.

    def encode(
        self,
        data: Bytes,
        itemsize: int,
        shape: tuple[int, ...],
        allocate: Callable[[int], Bytes],
    ) -> tuple[Layout, Bytes] | None:
        """Code a tensor's bytes, given its shape in memory order, or return None to decline.

        `allocate` is called at most twice, and the result can still be None after that.
        """
        if data.size != itemsize * math.prod(shape):
            raise ValueError(f"{data.size} bytes do not hold {shape} items of {itemsize} bytes")
        layouts = _candidate_layouts(itemsize, shape)
        if not layouts:
            return None
        bits = data.view(f"u{itemsize}")
        screened = _screen(bits, layouts)
        if screened is None:
            return None
        layout, sampled = screened

        if all(values.size <= TABLE_ENTRIES for values in sampled):
            source = self._source_for(itemsize, sampled)
            if source.batches_to_skip:
                source.batches_to_skip -= 1
            elif source.encode(bits, layout, coded := allocate(coded_size(layout))):
                return layout, coded
        return _encode_with_strays(bits, layout, allocate)

    def _source_for(self, itemsize: int, sampled: list[_Bits]) -> "_Source":
        alike = [
            source
            for source in self._sources
            if source.itemsize == itemsize and len(source.palettes) == len(sampled)
        ]
        chosen = next((source for source in alike if source.recognises(sampled)), None)
        if chosen is None:
            # A source that is paused after failures stays paused, though its values are all new.
            chosen = next((source for source in alike if source.pause_batches), None)
        if chosen is None:
            chosen = _Source(itemsize, [_Palette(itemsize) for _ in sampled])
        else:
            self._sources.remove(chosen)
        self._sources.appendleft(chosen)
        return chosen


def decode(layout: Layout, coded: Bytes, out: Bytes) -> None:
    """Fill `out` with the tensor's bytes. Thread-safe, and safe whatever `coded` holds.

    Beside a busy Python thread each NumPy call waits a switch interval to get the GIL back, so
    this makes a few large calls rather than many that fit the cache.
    """
    check_layout(layout)
    if (coded.size, out.size) != (coded_size(layout), decoded_size(layout)):
        raise ValueError(
            f"palette layout {layout!r} decodes {coded_size(layout)} bytes into "
            f"{decoded_size(layout)}, not {coded.size} into {out.size}"
        )
    _, outer, channels, inner, _ = layout
    tables, codes, strays = split(layout, coded)
    values = out.view(tables.dtype)

    # Looking codes up two at a time halves the work, the scratch memory and the calls.
    pairs_pay = outer * inner >= _MIN_PAIRED_ELEMENTS_PER_CHANNEL
    if pairs_pay and inner % 2 == 0:
        _look_up(_pair_tables(tables, tables), codes.view("<u2"), inner // 2, values)
    elif pairs_pay and inner == 1 and outer % 2 == 0:
        two_pixels = np.arange(2 * channels) % channels
        pair_tables = _pair_tables(tables[two_pixels[0::2]], tables[two_pixels[1::2]])
        _look_up(pair_tables, codes.view("<u2"), 1, values)
    else:
        _look_up(tables[:, :, np.newaxis], codes, inner, values)
    if strays.size:
        places = np.flatnonzero(codes == ESCAPE)[: strays.size]
        values[places] = strays[: places.size]


class _Palette:
    """One channel's values, and a perfect hash from a value to its code.

    A value's hash is its product with an odd multiplier, which loses no information, and the
    hash's top bits are its slot. The slot holds that hash with the code XORed into the top byte.
    So `slot ^ hash` leaves the code above all zeros for this value, and for no other: one lookup
    both codes and verifies.
    """

    def __init__(self, itemsize: int) -> None:
        self.values: _Bits = np.empty(0, f"u{itemsize}")
        self._word: type[np.unsignedinteger[Any]] = np.uint64 if itemsize == 8 else np.uint32
        word_bits = np.iinfo(self._word).bits
        self._slot_shift = self._word(word_bits - _SLOT_BITS)
        self._code_shift = self._word(word_bits - 8)
        self._mismatch_mask = self._word(2 ** (word_bits - 8) - 1)
        self._multiplier = self._word(1)
        self._slots = self._vacant_slots()

    def encode(self, bits: _Bits, codes: Bytes, scratch: "_Scratch") -> bool:
        """Write the codes of `bits`, learning new values. False if they don't all fit."""
        while True:
            found = self._find(bits, scratch)
            if not np.bitwise_or.reduce(found, axis=None) & self._mismatch_mask:
                break
            if not self.learn(_distinct(bits[(found & self._mismatch_mask) != 0])):
                return False
        found >>= self._code_shift
        np.copyto(codes, found, casting="unsafe")
        return True

    def encode_or_escape(self, bits: _Bits, codes: Bytes, scratch: "_Scratch") -> None:
        """Write the codes of `bits`, and ESCAPE for values that it lacks."""
        found = self._find(bits, scratch)
        is_stray = (found & self._mismatch_mask) != 0
        found >>= self._code_shift
        np.copyto(codes, found, casting="unsafe")
        np.copyto(codes, ESCAPE, where=is_stray)

    def _find(self, bits: _Bits, scratch: "_Scratch") -> _Bits:
        """Return each value's `slot ^ hash`."""
        hashes, slot_numbers, found = scratch.shaped(bits.shape, self._word)
        np.multiply(bits, self._multiplier, out=hashes, dtype=self._word)
        np.right_shift(hashes, self._slot_shift, out=found)
        np.copyto(slot_numbers, found, casting="unsafe")
        self._slots.take(slot_numbers, out=found, mode="wrap")
        found ^= hashes
        return found

    def learn(self, new_values: _Bits) -> bool:
        if self.values.size + new_values.size > TABLE_ENTRIES:
            return False
        values = np.concatenate([self.values, new_values])
        for multiplier in _ODD_MULTIPLIERS.astype(self._word):
            hashes = np.multiply(values, multiplier, dtype=self._word)
            slot_numbers = (hashes >> self._slot_shift).astype(np.intp)
            if _distinct(slot_numbers).size == values.size:
                codes = np.arange(values.size, dtype=self._word)
                self._slots = self._vacant_slots()
                self._slots[slot_numbers] = hashes ^ (codes << self._code_shift)
                self.values, self._multiplier = values, multiplier
                return True
        return False

    def _vacant_slots(self) -> _Bits:
        # Each differs from every hash that leads to it, in the lowest bit of the slot number.
        slots = np.arange(2**_SLOT_BITS, dtype=self._word)
        slots ^= self._word(1)
        slots <<= self._slot_shift
        return slots


class _Scratch:
    """Working memory for one piece, which all of a tensor's pieces share."""

    def __init__(self) -> None:
        self._rows = tuple(np.empty((3, _ENCODE_PIECE_ELEMENTS), np.uint64))

    def shaped(
        self, shape: tuple[int, ...], word: type[np.unsignedinteger[Any]]
    ) -> tuple[_Bits, NDArray[np.intp], _Bits]:
        first, second, third = self._rows
        return (
            np.ndarray(shape, word, first),
            np.ndarray(shape, np.intp, second),
            np.ndarray(shape, word, third),
        )


@dataclass(eq=False)
class _Source:
    """What is known of one recurring tensor, such as the batches' images.

    It codes without strays, and after each failure at that it pauses for longer.
    """

    itemsize: int
    palettes: list[_Palette]
    pause_batches: int = 0
    batches_to_skip: int = 0

    def recognises(self, sampled: list[_Bits]) -> bool:
        known = sum(
            np.intersect1d(palette.values, values, assume_unique=True).size
            for palette, values in zip(self.palettes, sampled, strict=True)
        )
        return 2 * known >= sum(values.size for values in sampled)

    def encode(self, bits: _Bits, layout: Layout, coded: Bytes) -> bool:
        inherited = any(palette.values.size for palette in self.palettes)
        fits = self._fill(bits, layout, coded)
        if not fits and inherited:
            # Values of earlier batches may be what filled the table.
            self.palettes = [_Palette(self.itemsize) for _ in self.palettes]
            fits = self._fill(bits, layout, coded)
        if fits:
            self.pause_batches //= 2
        else:
            self.pause_batches = min(2 * self.pause_batches or 1, MAX_PAUSE_BATCHES)
            self.batches_to_skip = self.pause_batches
        return fits

    def _fill(self, bits: _Bits, layout: Layout, coded: Bytes) -> bool:
        tables, codes, _ = split(layout, coded)
        scratch = _Scratch()
        for channel, some_bits, their_codes in _channel_pieces(layout, bits, codes):
            if not self.palettes[channel].encode(some_bits, their_codes, scratch):
                return False
        _write_tables(self.palettes, tables)
        return True


def _encode_with_strays(
    bits: _Bits, layout: Layout, allocate: Callable[[int], Bytes]
) -> tuple[Layout, Bytes] | None:
    """Codes with tables for this batch alone, as the commonest values change with the images."""
    palettes = []
    for sample in _samples(bits, layout, _survey_fractions(layout)):
        values, counts = np.unique(sample, return_counts=True)
        common = np.argsort(counts)[-ESCAPE:]
        if counts[common].sum() < sample.size * (1 - _MAX_STRAY_SHARE[bits.itemsize]):
            return None
        palettes.append(_Palette(bits.itemsize))
        palettes[-1].learn(values[common])
    codes, scratch = np.empty(bits.size, np.uint8), _Scratch()
    for channel, some_bits, their_codes in _channel_pieces(layout, bits, codes):
        palettes[channel].encode_or_escape(some_bits, their_codes, scratch)
    strays = bits[codes == ESCAPE]
    layout = (*layout[:4], strays.size)
    if not pays(layout):
        return None
    coded = allocate(coded_size(layout))
    tables, coded_codes, coded_strays = split(layout, coded)
    _write_tables(palettes, tables)
    coded_codes[:], coded_strays[:] = codes, strays
    return layout, coded


def _survey_fractions(layout: Layout) -> NDArray[np.float64]:
    _, outer, _, inner, _ = layout
    step = math.ceil(_MAX_SURVEY_STEP * _SURVEY_FRACTIONS.size / (outer * inner))
    return _SURVEY_FRACTIONS[:: min(step, _MAX_SURVEY_STEP)]


def _channel_pieces(
    layout: Layout, bits: _Bits, codes: Bytes
) -> Iterator[tuple[int, _Bits, Bytes]]:
    """Yield a channel's number, a piece of its values and the room for their codes."""
    _, outer, channels, inner, _ = layout
    bits, codes = bits.reshape(outer, channels, inner), codes.reshape(outer, channels, inner)
    for rows, columns in _pieces(outer, inner, _ENCODE_PIECE_ELEMENTS):
        for channel in range(channels):
            yield channel, bits[rows, channel, columns], codes[rows, channel, columns]


def _write_tables(palettes: list[_Palette], tables: _Bits) -> None:
    tables.fill(0)  # Unused entries must not carry old memory onto the wire.
    for table, palette in zip(tables, palettes, strict=True):
        table[: palette.values.size] = palette.values


def pays(layout: Layout) -> bool:
    """Return whether coding saves enough bytes to be worth its time."""
    size = decoded_size(layout)
    return size >= MIN_DATA_BYTES and 4 * coded_size(layout) <= 3 * size


def _candidate_layouts(itemsize: int, shape: tuple[int, ...]) -> list[Layout]:
    """Return a layout for each axis that could be the channels, or else one with a single table.

    Whatever fits a single table also fits a table per channel, so that is never tried as well.
    """
    if itemsize not in _ITEMSIZES:
        return []
    by_axis = [
        (itemsize, math.prod(shape[:axis]), length, math.prod(shape[axis + 1 :]), 0)
        for axis, length in enumerate(shape)
        if 1 < length <= (MAX_CHANNELS if axis else _MAX_LEADING_CHANNELS)
    ]
    single_table = (itemsize, 1, 1, math.prod(shape), 0)
    return list(filter(pays, by_axis)) or list(filter(pays, [single_table]))


def _screen(bits: _Bits, layouts: list[Layout]) -> tuple[Layout, list[_Bits]] | None:
    """Return the layout that a sample fits best and each channel's sampled values, if any fits."""
    most_strays = int(_MAX_STRAY_SHARE[bits.itemsize] * _SAMPLE_FRACTIONS.size)
    best, fewest_values = None, TABLE_ENTRIES + most_strays + 1
    for layout in layouts:
        sampled = []
        for sample in _samples(bits, layout, _SAMPLE_FRACTIONS):
            sampled.append(_distinct(sample))
            if sampled[-1].size >= fewest_values:
                break
        else:
            best, fewest_values = (layout, sampled), max(values.size for values in sampled)
    return best


def _samples(bits: _Bits, layout: Layout, fractions: NDArray[np.float64]) -> Iterator[_Bits]:
    """Yield each channel's values at these fractions of its length."""
    _, outer, channels, inner, _ = layout
    rows, columns = np.divmod((fractions * (outer * inner)).astype(np.intp), inner)
    first_channel_positions = rows * (channels * inner) + columns
    for channel in range(channels):
        yield bits[channel * inner :].take(first_channel_positions)


def _distinct(values: NDArray[Any]) -> NDArray[Any]:
    # np.unique hashes since NumPy 2.3, which is several times slower on arrays like these.
    ordered = np.sort(values)
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


def split(layout: Layout, coded: Bytes) -> tuple[_Bits, Bytes, _Bits]:
    """Return the tables, the codes and the strays."""
    itemsize, outer, channels, inner, _ = layout
    codes_start = channels * TABLE_ENTRIES * itemsize
    codes_end = codes_start + outer * channels * inner
    tables = coded[:codes_start].view(f"u{itemsize}").reshape(channels, TABLE_ENTRIES)
    return tables, coded[codes_start:codes_end], coded[codes_end:].view(f"u{itemsize}")


def _pieces(rows: int, columns: int, limit: int) -> Iterator[tuple[slice, slice]]:
    """Cover a grid with runs of whole rows, or parts of one row, of at most `limit` cells."""
    row_step = max(1, limit // columns)
    column_step = math.ceil(columns / math.ceil(columns / limit))
    for row in range(0, rows, row_step):
        for column in range(0, columns, column_step):
            yield slice(row, row + row_step), slice(column, column + column_step)


def _pair_tables(firsts: _Bits, seconds: _Bits) -> _Bits:
    """Return tables from two codes, read as a little-endian uint16, to their two values."""
    pairs = np.empty((len(firsts), TABLE_ENTRIES, TABLE_ENTRIES, 2), firsts.dtype)
    pairs[..., 0] = firsts[:, np.newaxis, :]
    pairs[..., 1] = seconds[:, :, np.newaxis]
    return pairs.reshape(len(firsts), -1, 2)


def _look_up(tables: _Bits, keys: _Bits, run: int, out: _Bits) -> None:
    """Write each key's entry to `out`, moving to the next table after every `run` keys.

    `tables` has the shape (tables, entries, values in an entry).
    """
    count, entries, width = tables.shape
    all_entries = tables.reshape(-1, width)
    table_starts = np.arange(0, count * entries, entries, dtype=np.uint32)
    out = out.reshape(-1, width)
    # An entry as wide as an index can replace its own index: no scratch, so no need for pieces.
    in_place = width * tables.itemsize == np.dtype(np.intp).itemsize
    limit = max(keys.size, _MIN_ROW_LOOKUPS) if in_place else _DECODE_PIECE_LOOKUPS
    scratch = np.empty(0 if in_place else min(keys.size, limit), np.intp)
    done = 0
    for piece, starts in _keys_with_table_starts(keys, table_starts, run, limit):
        target = out[done : done + piece.size]
        indices = target.reshape(-1).view(np.intp) if in_place else scratch[: piece.size]
        np.add(piece, starts, out=indices.reshape(piece.shape))
        # No index is out of range, but the default mode would buffer the output.
        all_entries.take(indices, axis=0, out=target, mode="clip")
        done += piece.size


def _keys_with_table_starts(
    keys: _Bits, table_starts: _Bits, run: int, limit: int
) -> Iterator[tuple[_Bits, _Bits]]:
    """Yield successive pieces of `keys`, each with its tables' starts in a broadcastable shape."""
    cycle = table_starts.size * run
    if cycle < _MIN_ROW_LOOKUPS:
        row = np.tile(table_starts.repeat(run), _MIN_ROW_LOOKUPS // cycle)
        whole = keys.size - keys.size % row.size
        grid = keys[:whole].reshape(-1, row.size)
        for rows, _ in _pieces(len(grid), row.size, limit):
            yield grid[rows], row
        if whole < keys.size:
            yield keys[whole:], row[: keys.size - whole]
    else:
        grid = keys.reshape(-1, run)
        for rows, columns in _pieces(len(grid), run, limit):
            planes = np.arange(*rows.indices(len(grid)))
            yield grid[rows, columns], table_starts[planes % table_starts.size, np.newaxis]
